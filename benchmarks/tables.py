"""Markdown tables, printed row by row so that a long benchmark shows its progress."""


def print_header(*titles: str) -> None:
    print(f"\n| {' | '.join(titles)} |\n{'|---' * len(titles)}|")


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)
