"""`phoenix_page URL TEXT OUT.png`: opens a span's events in Chromium, and waits to see TEXT.

It is a command so that it can run inside Phoenix's network namespace.
"""

import sys

from tests.host.browser import chromium


def main(url, text, picture):
    with chromium() as browser:
        page = browser.new_page(viewport={"width": 1400, "height": 940})
        page.set_default_timeout(120_000)
        page.goto(url)
        page.get_by_role("tab", name="Events").click()
        events = page.get_by_role("tabpanel", name="Events")
        for name in ("sandbox.process.exit", "sandbox.output"):
            events.get_by_role("button", name=name).click()
        events.get_by_text(text).first.wait_for()  # The key lines repeat a short tail.
        events.get_by_role("button", name="Wrap each row").last.click()
        page.get_by_role("tab", name="Events").click()  # Otherwise a tooltip covers the text.
        page.get_by_role("dialog").screenshot(path=picture, animations="disabled")


if __name__ == "__main__":
    main(*sys.argv[1:])
