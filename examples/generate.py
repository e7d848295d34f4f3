"""Generates text in float32 and in int4, and compares their memory and speed.

Needs the llm extra. The default model is a download of 270 MB.
"""

import argparse
import statistics
import time

from jaxq import llm

TIMED_TOKENS = 64
TIMED_RUNS = 7


def tokens_per_second(models: list[llm.Model], prompt: str) -> list[float]:
    """Times decoding alone: a prompt of one token, and no early stop. The models take turns."""

    def seconds(model: llm.Model) -> float:
        last_token = model.tokenizer.encode(prompt)[-1:]
        start = time.perf_counter()
        model.generate_tokens(last_token, TIMED_TOKENS, stop_tokens=())
        return time.perf_counter() - start

    runs = [[seconds(model) for model in models] for _ in range(TIMED_RUNS)]
    return [TIMED_TOKENS / statistics.median(times) for times in zip(*runs, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="The capital of France is")
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub id or a folder"
    )
    parser.add_argument("--max-tokens", type=int, default=20, help="length of the printed text")
    arguments = parser.parse_args()

    try:
        models = [llm.load(arguments.model), llm.load(arguments.model, "int4")]
        texts = [model.generate(arguments.prompt, arguments.max_tokens) for model in models]
    except (ImportError, OSError, ValueError) as error:
        parser.exit(1, f"error: {error}\n")
    sizes = [model.nbytes / 1e6 for model in models]
    speeds = tokens_per_second(models, arguments.prompt)

    print(f"{'':8}{'MB':>8}{'tokens/s':>10}  {arguments.prompt!r} ...")
    for row in zip(("float32", "int4"), sizes, speeds, texts, strict=True):
        print("{:8}{:8.1f}{:10.1f}  {!r}".format(*row))
    print(f"int4 is {sizes[0] / sizes[1]:.1f}x smaller, at {speeds[1] / speeds[0]:.2f}x the speed")
    print("This int4 is plain rounding. `jaxq quantize` calibrates, and loses far less quality.")


if __name__ == "__main__":
    main()
