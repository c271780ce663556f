"""The sizes, in bytes, at which dpfast changes its way of moving or keeping data. None of them changes a result.

They were chosen on the simulator, and no GPU has confirmed them.
"""

KIB, MIB = 1 << 10, 1 << 20

# Links
COALESCED_BYTES = 256 * KIB  # below this, starting a copy costs about as much as its bytes do
SERIAL_BYTES = 256 * KIB  # below this, dispatching a CPU copy costs more than torch's threads save
PINNED_BYTES = 32 * MIB  # the ring of each GPU that has no peer access
# Torch's host allocator would round each large shard up to a power of two, and keep those of three calls for good.
MOST_STAGED_BYTES = 2 * PINNED_BYTES  # larger uploads pass through a ring
# By whether the extension issues the copies, and the chain has over four GPUs: a chunk, and one of a lone large weight.
CHUNK_BYTES = {
    (True, False): (6 * MIB, 4 * MIB),
    (True, True): (32 * MIB, 16 * MIB),
    (False, False): (32 * MIB, 16 * MIB),
    (False, True): (64 * MIB, 64 * MIB),
}
LONE_BYTES = 64 * MIB  # more than a bucket holds, so a message this large is one tensor
UNPACED_BYTES = MIB  # uploads this small in all share a segment of the allocator, and cost no memory
WINDOW_BYTES = 4 * MIB  # torch's sums and fingerprints work through windows this large, which bounds their temporaries

# Weights and gradients. Forward waits for the first bucket, and the step for that bucket's gradients, so it is small.
# Later ones cross while the lanes compute, and grow until the host's time for each no longer counts.
FIRST_BYTES, BUCKET_BYTES = 4 * MIB, 32 * MIB
LARGE_BYTES = MIB  # a gradient this large that is alone in its group travels as it is, with no packed twin
CHEAP_BYTES = MIB  # sending this much takes about as long as the host sync that would save it
SEGMENT_BYTES = 2 * MIB  # of weights or gradients, the least for which a CUDA graph is cut in two
UNDONE_BYTES = 16 * MIB  # of the module's tensors that forward writes to, the most that a follower copies first

# Outputs
SHARDED_FROM = 4 * MIB  # below this, one copy costs less than running later ops shard by shard
ALWAYS_SENT_BYTES = 16 * MIB  # of a layer's weights, which go to the shards even if those are smaller

# Running once
RECUT_BYTES = 64 * KIB  # from this size, a whole operand is worth cutting
POOLED_BYTES = MIB  # below this, a move costs the host more than it costs the link
POOL_BUCKET_BYTES = 4 * MIB  # of small sums that travel together
ONE_BY_ONE_BYTES = 16 * MIB  # from this size, the first device takes in one lane's term at a time

# ShardedOptimizer
ROUND_BYTES = 16 * MIB  # of weights on one device at a time: a step's scratch memory is a few times this
LEAST_PART_BYTES = KIB  # of a weight that is cut among several owners
