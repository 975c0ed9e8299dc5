"""A prefilled prefix that many prompts continue from: `Reader`, and the cache that `eval` scores with."""
