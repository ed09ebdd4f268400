// What both halves of the imitation of Cilium share.
#pragma once

#include <linux/bpf.h>

#define SECTION(name) __attribute__((section(name), used))
#define INLINE static inline __attribute__((always_inline))
#define HELPER(result, name, ...) static result (*const name)(__VA_ARGS__) = (void *)BPF_FUNC_##name

// Maps have no BTF, as Cilium's often have none.
#define MAP(name, type, key_size, value_size, entries, flags) \
	SECTION("maps") __u32 name[5] = { BPF_MAP_TYPE_##type, key_size, value_size, entries, flags }

#if __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__
#define swap16(x) __builtin_bswap16(x)
#define swap32(x) __builtin_bswap32(x)
#else
#define swap16(x) (x)
#define swap32(x) (x)
#endif

// The third word of an IPv4 address that is mapped into IPv6, which is how they are all kept here.
#define MAPPED swap32(0xffff)

enum { MOST_BACKENDS = 4, MOST_CONNECTIONS = 16384 };

HELPER(void *, map_lookup_elem, void *map, const void *key);
HELPER(long, map_update_elem, void *map, const void *key, const void *value, __u64 flags);

// In network order.
struct end {
	__u32 address[4];
	__u16 port;
	__u16 zero;
};

struct service {
	struct end backends[MOST_BACKENDS];
	__u32 count;
};

MAP(services, HASH, sizeof(struct end), sizeof(struct service), 64, 0);

// One of the backends of `dialled`, if that is a Service.
INLINE struct end *pick_backend(const struct end *dialled, __u32 dice)
{
	struct service *service = map_lookup_elem(services, dialled);
	if (!service || !service->count)
		return 0;
	return &service->backends[dice % service->count & (MOST_BACKENDS - 1)];
}

SECTION("license") char LICENSE[] = "Apache-2.0";
