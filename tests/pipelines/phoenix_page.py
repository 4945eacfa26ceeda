"""`phoenix_page URL OUT.png TEXT...`: opens a span in Chromium, and waits to see each TEXT.

It is a command so that it can run inside Phoenix's network namespace.
"""

import sys

from tests.host.browser import chromium


def main(url, picture, *texts):
    with chromium() as browser:
        page = browser.new_page(viewport={"width": 1400, "height": 720})
        page.set_default_timeout(120_000)
        page.goto(url)
        panes = page.get_by_role("tabpanel", name="Info")
        for text in texts:
            panes.get_by_text(text).first.wait_for()
        page.get_by_role("dialog").screenshot(path=picture, animations="disabled")


if __name__ == "__main__":
    main(*sys.argv[1:])
