"""Templates, rules and backends, the registry that holds them, and the plugins that fill it."""
