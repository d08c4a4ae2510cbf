import re

from tests.rig import ROOT

PAGES = [*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")]


def leads_somewhere(page, link):
    name, _, anchor = link.partition("#")
    target = page.parent / name if name else page
    if not anchor or not target.exists():
        return target.exists()
    headings = re.findall(r"^#+ (.+)", target.read_text(), re.MULTILINE)
    return anchor in {re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings}


def test_every_link_in_the_manual_leads_to_a_file_and_a_heading():
    links = [(p, to) for p in PAGES for to in re.findall(r"\]\((?!https?:)(.+?)\)", p.read_text())]
    assert links and [(p.name, to) for p, to in links if not leads_somewhere(p, to)] == []
