"""Both forms of the sampler hash with these, so that a seed gives the same draws on any device."""

MULTIPLIERS = (0x2C1B3C6D, 0x297A2D39)  # odd, and positive as int32
