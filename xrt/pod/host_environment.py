"""The variables that a host's process starts with."""

EVERYWHERE = {
    "RAY_worker_niceness": "0",  # Ray's default of 15 lets anything else disturb a timing.
    "RAY_EXPERIMENTAL_NOSET_TPU_VISIBLE_CHIPS": "1",  # A host holds all its chips.
}
# A TPU's memory is mapped once. A CPU device's is malloc's, whose page faults would be most of a sample.
# Keeping the largest blocks too, with mmap_max=0, fragments the heap to 7 times the payload.
_MALLOC = {
    "hugetlb": 1,
    "mmap_threshold": 32 * 2**20,  # The most that it takes. Smaller blocks are kept until the case ends.
    "trim_threshold": 2**40,
    # malloc_trim leaves up to 64 MiB in each arena but the first, and the default is 8 arenas a core.
    # A single arena slows a call with many arrays by half or more.
    "arena_max": 4,
    # These caches hold the scraps beside an aligned block, which is then too small for the next round's.
    "tcache_count": 0,
    "mxfast": 0,
}
ON_CPU = {"GLIBC_TUNABLES": ":".join(f"glibc.malloc.{name}={value}" for name, value in _MALLOC.items())}
