def patterns(config, effect="deny"):
    return [rule.pattern for rule in config.policy.rules if rule.effect == effect]
