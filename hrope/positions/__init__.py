"""How a model learns where a token is: label rules, rotary blocks and the other schemes."""
