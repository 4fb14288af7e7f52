"""Builds a `PolicySettings` without the config loader."""

from seamkit.capabilities.settings import AllowLists, PolicySettings, RestrictionLists


def build_policy_settings(rules, replaced=(), **settings):
    """Return settings that contain `rules`. Each `allow` list in `replaced` is set, even to []."""
    lists = {"allow": dict.fromkeys(replaced, ()), "deny": {}, "ask": {}}
    for rule in rules:
        section = lists[rule.effect]
        section[rule.kind] = (*section.get(rule.kind, ()), rule.pattern)
    return PolicySettings(
        allow=AllowLists(**lists["allow"]),
        deny=RestrictionLists(**lists["deny"]),
        ask=RestrictionLists(**lists["ask"]),
        origins={(rule.effect, rule.kind, rule.pattern): rule.origin for rule in rules},
        **settings,
    )
