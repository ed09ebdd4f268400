// Masquerade, Services and NodePorts in tc. Packets are translated by `sessions`. The maps of Cilium's layout are
// only written, so that they can be hidden or made to lie.
//
// PREAMBLE is the number of bytes before the address in those maps' values, which in Cilium is 32.
#include "headers.h"

HELPER(__u32, get_prandom_u32, void);
HELPER(long, redirect_neigh, __u32 ifindex, void *next_hop, int size, __u64 flags);

// PASS also keeps any later tcx program from running, as Cilium's verdict does.
enum { PASS = 0, DROP = 2 };
enum { FIRST_PORT = 32768, PORT_TRIES = 16 };

enum hook { FROM_NETDEV, TO_NETDEV, FROM_WORKLOAD, TO_WORKLOAD };
enum place { WORLD, NODE, LOCAL_WORKLOAD, CLUSTER };
enum setting { MASQUERADE, RANDOM_PORTS, LIE, SETTINGS };
enum direction { OUTBOUND, REVERSE };

struct arrival {
	struct header header;
	__u32 hook;
};

struct prefix {
	__u32 length;
	__u32 address[4];
};

// What a packet's header becomes at a hook.
MAP(sessions, HASH, sizeof(struct arrival), sizeof(struct header), 4 * MOST_CONNECTIONS, BPF_F_NO_PREALLOC);
MAP(places, LPM_TRIE, sizeof(struct prefix), 4, 16, BPF_F_NO_PREALLOC);
MAP(settings, ARRAY, 4, 4, SETTINGS, 0);
// The node's IPv6 address, and then its IPv4 one.
MAP(node_ends, ARRAY, 4, sizeof(struct end), 2, 0);
MAP(cilium_snat_v4_external, LRU_HASH, 14, PREAMBLE + 8, 2 * MOST_CONNECTIONS, 0);
MAP(cilium_snat_v6_external, LRU_HASH, 38, PREAMBLE + 24, 2 * MOST_CONNECTIONS, 0);

INLINE int is_on(__u32 setting)
{
	__u32 *value = map_lookup_elem(settings, &setting);
	return value && *value;
}

INLINE enum place place_of(const struct end *end)
{
	struct prefix prefix = { .length = 128 };
	__builtin_memcpy(prefix.address, end->address, 16);
	__u32 *place = map_lookup_elem(places, &prefix);
	return place ? *place : WORLD;
}

INLINE void reverse(struct header *reply, const struct header *header)
{
	reply->source = header->destination;
	reply->destination = header->source;
	reply->protocol = header->protocol;
}

// Has replies to `new` turned back into replies to `old`. Fails if they are already another connection's.
INLINE long claim_replies(enum hook hook, const struct header *old, const struct header *new, __u64 flags)
{
	struct arrival reply = { .hook = hook };
	struct header restored;
	reverse(&reply.header, new);
	reverse(&restored, old);
	return map_update_elem(sessions, &reply, &restored, flags);
}

// Gives `new` a source port that is free towards its destination.
INLINE int claim_port(const struct header *old, struct header *new, int try_own)
{
	for (int try = 0; try < PORT_TRIES; try++) {
		__u16 any = FIRST_PORT | get_prandom_u32();
		new->source.port = try == 0 && try_own ? old->source.port : swap16(any);
		if (!claim_replies(FROM_NETDEV, old, new, BPF_NOEXIST))
			return 1;
	}
	return 0;
}

// `size` is that of an address.
INLINE void publish_in(void *map, int size, const struct header *header, __u8 direction, const struct end *to)
{
	__u8 key[38] __attribute__((aligned(8))) = {};
	__u8 value[PREAMBLE + 24] __attribute__((aligned(8))) = {};
	int skipped = 16 - size;
	__builtin_memcpy(key, (__u8 *)header->destination.address + skipped, size);
	__builtin_memcpy(key + size, (__u8 *)header->source.address + skipped, size);
	__builtin_memcpy(key + 2 * size, &header->destination.port, 2);
	__builtin_memcpy(key + 2 * size + 2, &header->source.port, 2);
	key[2 * size + 4] = header->protocol;
	key[2 * size + 5] = direction;
	__builtin_memcpy(value + PREAMBLE, (__u8 *)to->address + skipped, size);
	__builtin_memcpy(value + PREAMBLE + size, &to->port, 2);
	map_update_elem(map, key, value, BPF_ANY);
}

INLINE void publish(const struct header *header, enum direction direction, const struct end *to)
{
	if (is_ipv4(to))
		publish_in(cilium_snat_v4_external, 4, header, direction, to);
	else
		publish_in(cilium_snat_v6_external, 16, header, direction, to);
}

INLINE int needs_masquerade(const struct header *header)
{
	switch (place_of(&header->source)) {
	case NODE:
		// The node's own ports are mapped too, so that no workload is given one of them.
		return is_on(MASQUERADE) && swap16(header->source.port) >= FIRST_PORT;
	case LOCAL_WORKLOAD:
		return is_on(MASQUERADE) && place_of(&header->destination) == WORLD;
	default:
		// A NodePort's client, on its way to a backend beyond the node.
		return 1;
	}
}

INLINE int masquerade(const struct arrival *packet, struct header *new)
{
	const struct header *old = &packet->header;
	__u32 family = is_ipv4(&old->source);
	struct end *node = map_lookup_elem(node_ends, &family);
	if (!node)
		return 0;
	// A reply from one of the node's own servers must keep its port.
	int is_own = place_of(&old->source) == NODE;
	new->source = *node;
	if (!claim_port(old, new, is_own || !is_on(RANDOM_PORTS)))
		return 0;

	struct header reply;
	reverse(&reply, new);
	publish(&reply, REVERSE, &old->source);
	publish(old, OUTBOUND, &new->source);
	if (is_on(LIE) && !is_own && !claim_port(old, new, 0))
		return 0;
	return !map_update_elem(sessions, packet, new, BPF_ANY);
}

INLINE void balance(const struct arrival *packet, struct header *new, enum hook reply_hook)
{
	struct end *backend = pick_backend(&packet->header.destination, get_prandom_u32());
	if (!backend)
		return;
	new->destination = *backend;
	claim_replies(reply_hook, &packet->header, new, BPF_ANY);
	map_update_elem(sessions, packet, new, BPF_ANY);
}

INLINE int translate(struct __sk_buff *skb, enum hook hook)
{
	struct arrival packet = { .hook = hook };
	if (!read_header(skb, &packet.header))
		return PASS;
	struct header *known = map_lookup_elem(sessions, &packet);
	struct header new = packet.header;
	if (known)
		new = *known;
	else if (hook == FROM_NETDEV)
		balance(&packet, &new, TO_NETDEV);
	else if (hook == FROM_WORKLOAD)
		balance(&packet, &new, TO_WORKLOAD);
	else if (hook == TO_NETDEV && needs_masquerade(&packet.header) && !masquerade(&packet, &new))
		return DROP;
	write_header(skb, &packet.header, &new);

	// What came for the node and now belongs beyond it goes straight back out, unseen by netfilter.
	if (hook == FROM_NETDEV && place_of(&packet.header.destination) == NODE) {
		enum place place = place_of(&new.destination);
		if (place == WORLD || place == CLUSTER)
			return redirect_neigh(skb->ifindex, 0, 0, 0);
	}
	return PASS;
}

#define HOOK(name, hook)                                \
	SECTION("classifier") int name(struct __sk_buff *skb) \
	{                                               \
		return translate(skb, hook);            \
	}

HOOK(from_netdev, FROM_NETDEV)
HOOK(to_netdev, TO_NETDEV)
HOOK(from_workload, FROM_WORKLOAD)
HOOK(to_workload, TO_WORKLOAD)
