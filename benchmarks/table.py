"""The benchmark's results as Markdown."""

from collections.abc import Iterable, Sequence
from typing import Any

STEPS, EMBEDDING, COMMANDS = "Steps, with data loading", "Embedding an image", "Whole commands"
NOTES = """\
- Stock PyTorch is float32 and eager, with Pillow in three workers per loader. Tuned PyTorch holds
  the images on the device, with channels last and fused SGD, and is the fastest setup tried.
  Both share BiAT's clean pass among its terms, as we do. For `adapt` both use skada's CORAL, and
  ours runs `ntsc`, which like them uses no VLM.
- ONNX Runtime runs transformers' DINOv2 as PyTorch exports it, in float32, with all its graph
  optimizations, and the batch and threads that embed fastest. The export is not timed. In int8 it
  has `quantize_dynamic`'s products. On a CPU ours embeds in int8, in `adapt` and `predict` too.
- The `table-` cases are fixed parts of a table, over 3 seeds, with features cached and nothing
  compiled. PyTorch trains their runs one by one, and ours a run on each core.
- Embedding is timed from the file, after a first pass, so without start-up or compilation.
- Speed-up is that row's time over ours.
- A step's operations are those of the PyTorch step's matrix products and convolutions, for every
  implementation. The ceiling is the highest rate in the first table.
- Memory is the peak resident size of the largest process, preparation and compilation included.
  Other workers are not added.
- Whole commands start with empty caches of images and compiled code, and write no report.
"""


def format_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))


def format_duration(result: dict[str, Any]) -> str:
    if "error" in result:
        return "failed"
    seconds = result["seconds"]
    return f"{1e3 * seconds:.3g} ms" if seconds < 0.9995 else f"{seconds:.2f} s"


def format_cell(value: float | None, template: str, unit: float = 1) -> str:
    return "" if value is None else template.format(value / unit)


def format_case_rows(name: str, case: dict[str, Any], ceiling: float) -> Iterable[dict[str, str]]:
    ours = case["contenders"]["ours"].get("seconds")
    for implementation, result in case["contenders"].items():
        seconds, flops = result.get("seconds"), case.get("flops")
        rate = flops / seconds if flops and seconds else None
        is_baseline = not implementation.startswith("ours")
        speed_up = seconds / ours if seconds and ours and is_baseline else None
        yield {
            "case": name,
            "implementation": implementation,
            "setup": result.get("setup", ""),
            "time": format_duration(result),
            "images/s": format_cell(
                1 / seconds if seconds and "images" in case else None, "{:,.1f}"
            ),
            "speed-up": format_cell(speed_up, "{:.2f}×"),
            "GFLOP": format_cell(flops, "{:,.2f}", 1e9),
            "GFLOP/s": format_cell(rate, "{:,.0f}", 1e9),
            "of ceiling": format_cell(rate, "{:.0%}", ceiling),
            "device busy": format_cell(result.get("busy"), "{:.0%}"),
            "memory": format_cell(result.get("peak_bytes"), "{:.2f} GB", 1e9),
            "device memory": format_cell(result.get("device_bytes"), "{:.2f} GB", 1e9),
            "accuracy": format_cell(result.get("accuracy"), "{:.1f}"),
        }


def get_section_title(case: dict[str, Any]) -> str:
    return STEPS if "flops" in case else EMBEDDING if "images" in case else COMMANDS


def format_report(results: dict[str, Any]) -> str:
    machine, ceilings, cases = results["machine"], results["ceilings"], results["cases"]
    ceiling = max(rate for rates in ceilings.values() for rate in rates.values())
    settings = ", ".join(f"`{k}={v}`" for k, v in machine["environment"].items())
    text = (
        f"# Speed\n\n`{results['command']}`\n\n"
        + ("**Tiny sizes: these times measure nothing.**\n\n" if results["tiny"] else "")
        + f"{machine['cpu']}, {machine['cores']} cores, {machine['memory_bytes'] / 2**30:.0f} GiB, "
        f"{machine['gpu'] or 'no GPU'}; load {machine['load_at_start']:.1f} at the start. "
        + ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
        + (f". Environment: {settings}" if settings else "")
        + f".\n\nPhotographs: {results['images']}.\n\n## Matrix products, GFLOP/s\n\n"
    )
    text += format_table(
        ["", *ceilings["JAX"]],
        ([name, *(f"{r / 1e9:,.0f}" for r in rates.values())] for name, rates in ceilings.items()),
    )
    for title in (STEPS, EMBEDDING, COMMANDS):
        section_cases = {
            name: case for name, case in cases.items() if get_section_title(case) == title
        }
        if rows := [
            row for item in section_cases.items() for row in format_case_rows(*item, ceiling)
        ]:
            columns = [column for column in rows[0] if any(row[column] for row in rows)]
            text += f"\n## {title}\n\n" + format_table(
                columns, ([r[c] for c in columns] for r in rows)
            )
    tried = [
        [
            name,
            "; ".join(
                f"{setup}: {format_duration(result)}" for setup, result in case["tried"].items()
            ),
        ]
        for name, case in cases.items()
        if "tried" in case
    ]
    if tried:
        text += "\n## Tuned setups tried\n\n" + format_table(["case", "setups"], tried)
    return f"{text}\n{NOTES}"
