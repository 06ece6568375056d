"""Results as tables of text, which the terminal and Markdown both show."""

from dataclasses import dataclass

from attnkit.bench.contestants import PEERS
from attnkit.bench.results import GroupResult, Outcome, Results, RowResult


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    lines: list[list[str]]
    footnotes: list[str]


def tables(results: Results) -> list[Table]:
    return [_table(group) for group in results.groups.values() if group.rows]


def machine_line(results: Results) -> str:
    return "; ".join(f"{part} {value}" for part, value in results.machine.items())


def row_line(row: RowResult) -> str:
    """One finished row, for following a run."""
    cells = (f"{name} {_cell(outcome) or outcome.status}" for name, outcome in row.outcomes.items())
    return f"{row.name} {row.label} [{row.unit}]: {', '.join(cells)}"


def absences(results: Results) -> list[str]:
    """Why contestants have no figure: one line for each reason, with its rows."""
    rows: dict[str, list[str]] = {}
    for row in results.rows:
        for name, outcome in row.outcomes.items():
            if outcome.status != "ok":
                rows.setdefault(f"{name} {outcome.status}: {outcome.note}", []).append(row.name)
    return [f"{reason} ({', '.join(names)})" for reason, names in rows.items()]


def markdown(results: Results) -> str:
    blocks = [f"Measured with {machine_line(results)}."]
    for table in tables(results):
        rule = ["---", *["---:"] * (len(table.header) - 1)]
        lines = [
            "| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |"
            for line in (table.header, rule, *table.lines)
        ]
        blocks += [f"### {table.title}", "\n".join(lines)]
        blocks += ["\n".join(f"- {note}" for note in table.footnotes)] * bool(table.footnotes)
    return "\n\n".join(blocks) + "\n"


def _table(group: GroupResult) -> Table:
    names = group.contestants
    units = {row.unit for row in group.rows}
    lines = [
        [
            row.label + (f" ({row.unit})" if len(units) > 1 else ""),
            *(_cell(row.outcomes[name]) if name in row.outcomes else "" for name in names),
            f"{ratio:.2f}x" if (ratio := row.ratio(row.subject)) else "",
            _target(row),
            {True: "yes", False: "no", None: ""}[row.met],
        ]
        for row in group.rows
    ]
    title = group.title + (f" ({units.pop()})" if len(units) == 1 else "")
    header = ["row", *(PEERS.get(name, name) for name in names), "ratio", "target", "met"]
    return Table(title, header, lines, _means(group))


def _cell(outcome: Outcome) -> str:
    if outcome.value is None:
        return "" if outcome.status in ("ok", "declined") else outcome.status
    return f"{outcome.value:.0f}" if outcome.value >= 100 else f"{outcome.value:#.3g}"


def _target(row: RowResult) -> str:
    if not row.peers:
        return f"at most {row.target:g}"
    return f"{row.target:g}x " + " and ".join(PEERS[peer] for peer in row.peers)


def _means(group: GroupResult) -> list[str]:
    rows = len(group.rows)
    alike = len({(row.peers, row.target) for row in group.rows}) == 1
    if rows < 2 or not (alike or group.mean_target):
        return []
    several = len({peer for row in group.rows for peer in row.peers}) > 1
    names = PEERS | ({"target": "the faster peer"} if several else {})
    notes = []
    for name, means in group.means().items():
        parts = [
            f"{mean:.2f}x {names[peer]}" + f" ({count} of {rows} rows)" * (count < rows)
            for peer, (mean, count) in means.items()
            if peer in names
        ]
        judged = group.mean_target and name == group.rows[0].subject
        goal = f" (target {group.mean_target:g}x)" if judged else ""
        if parts:
            notes.append(f"Geometric mean of {name}{goal}: {', '.join(parts)}.")
    return notes
