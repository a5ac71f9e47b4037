"""What a ban costs the embedded engine, in CPU time.

The same requests are sampled to a fixed length with and without a ban of the markers, in turn. A
difference of a percent is within the noise of that, so the time outside the forward pass and the
draw is also taken by itself: the ban adds its work only there.
"""

import argparse
import time
from statistics import median

import cuelab
from cuelab.core.types import Request, Sampling
from cuelab.engines.embedded.decoding import Decoder
from cuelab.text.ban import word_ban


class Stopwatch:
    """Adds up the CPU time of this thread in one method of the decoder."""

    def __init__(self, name: str) -> None:
        self.seconds = 0.0
        method = getattr(Decoder, name)

        def timed(*arguments):
            began = time.thread_time()
            result = method(*arguments)
            self.seconds += time.thread_time() - began
            return result

        setattr(Decoder, name, timed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--rollouts", type=int, default=64)
    parser.add_argument("--tokens", type=int, default=48)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    engine = cuelab.load_engine(options.model, engine="embedded")
    engine.prepare()
    began = time.process_time()
    ban = word_ban(("markers",), engine.tokenizer)
    print(f"Building the ban, once: {time.process_time() - began:.2f} s")

    prompt = engine.tokenizer.encode_prompt("Here is how I solved the puzzle, step by step.")
    starting, adding, drawing = map(Stopwatch, ("job_for", "add_tokens", "_draw_tokens"))
    totals = {"plain": [], "banned": []}
    for number in range(options.rounds):
        for name, mask in (("plain", None), ("banned", ban)):
            seeds = range(number * options.rollouts, (number + 1) * options.rollouts)
            requests = [Request(prompt, seed, options.tokens, ban=mask) for seed in seeds]
            starting.seconds = adding.seconds = drawing.seconds = 0.0
            began = time.process_time()
            list(engine.sample(requests, Sampling(ignore_eos=True)))
            total = time.process_time() - began
            totals[name].append(total)
            outside = starting.seconds + adding.seconds - drawing.seconds
            print(f"{name:>6}: {total:.2f} s, of which {outside / total:.2%} is bookkeeping")
    print(f"Banned against plain: {median(totals['banned']) / median(totals['plain']) - 1:+.1%}")


if __name__ == "__main__":
    main()
