"""What a user does to the viewer and the forms, in a browser. `place` is a Playwright locator."""

from playwright.sync_api import expect


def open_tab(place, title):
    """Gives the tab's pane."""
    place.get_by_role("tab", name=title, exact=True).click()
    return place.locator(".gp-pane.gp-open")


def press(place, label):
    """Waits until the kernel has done the button's work."""
    button = place.get_by_role("button", name=label, exact=True, include_hidden=True)
    button.click()
    expect(button).not_to_have_attribute("aria-disabled", "true")


def upload(place, label, texts):
    with place.page.expect_file_chooser() as chooser:
        place.get_by_role("button", name=label, exact=True).click()
    files = [{"name": name, "mimeType": "text/plain", "buffer": text.encode()} for name, text in texts.items()]
    chooser.value.set_files(files)


def overflow(place):
    """The controls that stick out of the place, or out of the window."""
    return place.evaluate(
        """(place) => {
            const edge = Math.min(place.getBoundingClientRect().right, innerWidth) + 1;
            const controls = [...place.querySelectorAll("button, input, select, textarea, label, a")];
            const outside = (one) => !one.closest(".gp-scroll") && one.getBoundingClientRect().right > edge;
            return controls.filter(outside).map((one) => one.outerHTML);
        }"""
    )
