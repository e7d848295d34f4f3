"""Generates text in float32 and in int4, and compares their memory and speed.

Needs the llm extra. The default model is a download of 270 MB.
"""

import argparse
import time

from jaxq import llm

TIMED_TOKENS = 64
TIMED_RUNS = 3


def tokens_per_second(model: llm.Model, prompt: str) -> float:
    """Times decoding alone: a prompt of one token, no early stop, and the best of a few runs."""
    last_token = model.tokenizer.encode(prompt)[-1:]

    def seconds() -> float:
        start = time.perf_counter()
        model.generate_tokens(last_token, TIMED_TOKENS, stop_tokens=())
        return time.perf_counter() - start

    seconds()  # Compiles.
    return TIMED_TOKENS / min(seconds() for _ in range(TIMED_RUNS))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="The capital of France is")
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub id or a folder"
    )
    parser.add_argument("--max-tokens", type=int, default=20, help="length of the printed text")
    arguments = parser.parse_args()

    rows, sizes, speeds = [], [], []
    for format in (None, "int4"):
        try:
            model = llm.load(arguments.model, format)
            text = model.generate(arguments.prompt, arguments.max_tokens)
        except (ImportError, OSError, ValueError) as error:
            parser.exit(1, f"error: {error}\n")
        sizes.append(model.nbytes / 1e6)
        speeds.append(tokens_per_second(model, arguments.prompt))
        rows.append(f"{format or 'float32':8}{sizes[-1]:8.1f}{speeds[-1]:10.1f}  {text!r}")

    print(f"{'':8}{'MB':>8}{'tokens/s':>10}  {arguments.prompt!r} ...", *rows, sep="\n")
    print(f"int4 is {sizes[0] / sizes[1]:.1f}x smaller, at {speeds[1] / speeds[0]:.2f}x the speed")


if __name__ == "__main__":
    main()
