"""The sampling noise that every back end makes: a hash of seed, position and token id.

    key   = splitmix64(splitmix64(seed) + position)
    bits  = murmur(murmur(token ^ low half of key) + high half of key)
    noise = -log(-log((bits + 0.5) / 2**32))

There is no generator state, so there is none to lose with a worker.
"""

SPLITMIX_STEP = 0x9E3779B97F4A7C15
SPLITMIX_FACTORS = (0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
MURMUR_FACTORS = (0x85EBCA6B, 0xC2B2AE35)

# Penalties can overflow. Scores are clamped to this, so that their differences stay finite.
LARGEST_SCORE = 1e30

# Spreads the factors of `Kernels.add_checksums` over 32 bits. It is even, so each factor is odd.
CHECKSUM_FACTOR = 0x61C88646
