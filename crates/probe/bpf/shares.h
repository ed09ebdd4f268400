// Shares the tables between cgroups. A cgroup may take a row while it has taken fewer than are still
// free, so however many are noisy, some room is always left for the others.
#pragma once

#include "kernel.h"

// Cgroups are numbered in turn, so two live ones seldom have the same slot.
#define SHARE_SLOTS 4096

enum table { TABLE_PAGE, TABLE_SHARED, TABLE_LOOPBACK, TABLE_SUMMARIES, TABLE_DNS, TABLE_HELLOS, TABLES };

// What one cgroup has taken of each table in an epoch. A race may lose a few, which does no harm.
struct share {
	__u32 epoch;
	__u32 taken[TABLES];
};

struct {
	NUMBER(type, BPF_MAP_TYPE_ARRAY);
	NUMBER(max_entries, SHARE_SLOTS);
	TYPE(key, __u32);
	TYPE(value, struct share);
} shares SECTION(".maps");

// Adds `amount` to what a cgroup has taken, unless that has reached `most`.
INLINE int take_share(__u32 cgroup, __u32 epoch, enum table table, __u32 amount, __u32 most)
{
	__u32 slot = cgroup % SHARE_SLOTS;
	struct share *share = map_lookup_elem(&shares, &slot);
	if (!share)
		return 1;
	if (share->epoch != epoch)
		*share = (struct share){ .epoch = epoch };
	if (share->taken[table] >= most)
		return 0;
	share->taken[table] += amount;
	return 1;
}

// The first eighth of a table is not accounted for, so a usual node pays nothing for this.
INLINE int may_take_row(__u32 cgroup, __u32 epoch, enum table table, __u32 used, __u32 size)
{
	if (used < size / 8)
		return 1;
	// What stays inside a pod gives way first, and takes nothing from that pod's other traffic.
	__u32 most = table == TABLE_LOOPBACK ? (size - used) / 4 : size - used;
	return used < size && take_share(cgroup, epoch, table, 1, most);
}
