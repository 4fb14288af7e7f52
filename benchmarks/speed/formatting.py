"""Numbers and outcomes as text."""


def format_number(number):
    return f"{number:,.0f}" if number >= 100 else f"{number:.2g}" if number < 1 else f"{number:.3g}"


def format_ms(seconds):
    return f"{format_number(seconds * 1000)} ms"


def classify_ratio(ratio, goal):
    return "slower" if ratio < 1 else "" if not goal else "met" if ratio >= goal else "missed"
