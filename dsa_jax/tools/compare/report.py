"""The result of a comparison, and the table that users see."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Run:
    """What one of the two models did, with one request at a time.

    Attributes:
        prefill_tokens_per_second: The prompts' tokens, over the times to their first outputs.
        decode_tokens_per_second: None if `max_model_len` left no room to decode.
        codes_retrieved: The planted codes of which it predicted every token.
    """

    prefill_tokens_per_second: float
    decode_tokens_per_second: float | None
    codes_retrieved: int


@dataclasses.dataclass(frozen=True)
class PromptComparison:
    """One prompt's part of a `Comparison`.

    Attributes:
        name: Its file, its line, or its index.
        rows: The predictions that were compared, from the prompt's end and from its answer.
        sparse_rows: As in `RequestMetrics`, for the whole prompt and that answer.
    """

    name: str
    prompt_tokens: int
    rows: int
    sparse_rows: int
    kl: float
    top1_agreement: float


@dataclasses.dataclass(frozen=True)
class Comparison:
    """How some settings compare with the exact model. Its `str` is a table.

    Attributes:
        kl: The mean of KL(exact || settings) over the compared rows of all prompts, in nats.
        kl_p99: The 99th percentile of the same.
        top1_agreement: The share of those rows in which both have the same likeliest token.
        notes: What the figures do not cover, such as prompts that were too short to be sparse.
    """

    kl: float
    kl_p99: float
    top1_agreement: float
    codes_planted: int
    exact: Run
    settings: Run
    prompts: list[PromptComparison]
    device: str
    notes: list[str]

    def __str__(self) -> str:
        runs = self.exact, self.settings
        codes = [f"{run.codes_retrieved} of {self.codes_planted}" for run in runs]
        totals = [
            [f"On {self.device}", "Exact", "Your settings", "Ratio"],
            ["Mean KL", "", f"{self.kl:.4f}"],
            ["99th percentile of KL", "", f"{self.kl_p99:.4f}"],
            ["Top-1 agreement", "", f"{self.top1_agreement:.1%}"],
            ["Codes retrieved", *(codes if self.codes_planted else ["-", "-"])],
            ["Prefill, tokens/s", *_speeds(*(run.prefill_tokens_per_second for run in runs))],
            ["Decoding, tokens/s", *_speeds(*(run.decode_tokens_per_second for run in runs))],
        ]
        each = [["Prompt", "Tokens", "Sparse rows", "Compared rows", "Mean KL", "Top-1"]]
        for x in self.prompts:
            counts = (f"{count:,}" for count in (x.prompt_tokens, x.sparse_rows, x.rows))
            each.append([x.name, *counts, f"{x.kl:.4f}", f"{x.top1_agreement:.1%}"])
        return "\n\n".join(filter(None, [_table(totals), _table(each), "\n".join(self.notes)]))


def _speeds(exact: float | None, settings: float | None) -> list[str]:
    if exact is None or settings is None:
        return ["-", "-"]
    return [f"{exact:,.1f}", f"{settings:,.1f}", f"{settings / exact:.2f}x"]


def _table(rows: list[list[str]]) -> str:
    """The first row is the header. Columns after the first are aligned to the right."""
    widths = [max(len(row[i]) for row in rows if i < len(row)) for i in range(len(rows[0]))]
    lines = ([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])] for row in rows)
    return "\n".join("  ".join(cells) for cells in lines)
