"""Print a Countdown task that a 135M model can sometimes solve: add or subtract three numbers."""

import json
from itertools import combinations, product

for numbers in combinations(range(1, 13), 3):
    signs = product((1, -1), repeat=3)
    targets = {sum(sign * n for sign, n in zip(s, numbers, strict=True)) for s in signs}
    for target in sorted(target for target in targets if target > 0):
        print(json.dumps({"numbers": numbers, "target": target}))
