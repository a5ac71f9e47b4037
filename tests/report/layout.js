// What is wrong with the page's layout as it stands, as a list of complaints.
() => {
  const faults = [];
  const width = document.documentElement.clientWidth;
  if (document.documentElement.scrollWidth > width) faults.push("the page scrolls sideways");
  for (const element of document.querySelectorAll(".view :is(td, .finding, h3)")) {
    const box = element.getBoundingClientRect();
    if (box.width && (box.left < 0 || box.right > width)) faults.push(`off screen: ${element.textContent}`);
    const isSqueezed = box.width && box.width < 150 && element.textContent.length > 40;
    if (isSqueezed) faults.push(`squeezed: ${element.textContent}`);
  }
  for (const plot of document.querySelectorAll(".plot")) {
    const frame = plot.getBoundingClientRect();
    if (plot.querySelector(".nsewdrag").getBoundingClientRect().width < 120) faults.push(`no room: ${plot.ariaLabel}`);
    const labels = [...plot.querySelectorAll("text:not(.hoverlayer *)")].filter((label) => label.textContent.trim());
    const boxes = labels.map((label) => label.getBoundingClientRect());
    boxes.forEach((a, index) => {
      const text = labels[index].textContent;
      const isCut = a.left < frame.left - 2 || a.right > frame.right + 2 || a.top < frame.top - 2 || a.bottom > frame.bottom + 2;
      if (isCut) faults.push(`cut: ${text} in ${plot.ariaLabel}`);
      const covers = (b) => a.left + 3 < b.right && b.left + 3 < a.right && a.top + 3 < b.bottom && b.top + 3 < a.bottom;
      if (boxes.slice(0, index).some(covers)) faults.push(`overprinted: ${text} in ${plot.ariaLabel}`);
    });
  }
  return faults;
}
