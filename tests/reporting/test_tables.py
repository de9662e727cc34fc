from anger.reporting.tables import Table, format_markdown_table, format_text_table

TABLE = Table("Title", ["name", "count"], [["a|b", "1"], ["c\n\x1b", "20"]])


def test_format_text_table_aligns_escaped_cells():
    assert format_text_table(TABLE).splitlines() == [
        "Title",
        "name     count",
        "a|b          1",
        r"c\n\x1b     20",
    ]


def test_format_markdown_table_escapes_delimiters():
    assert format_markdown_table(TABLE).splitlines() == [
        "**Title**",
        "",
        "| name | count |",
        "| --- | --- |",
        r"| a\|b | 1 |",
        r"| c\n\x1b | 20 |",
    ]
