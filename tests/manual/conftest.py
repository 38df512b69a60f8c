from browsers import browser, open_page, wait_until_drawn  # noqa: F401
