// Reads and rewrites the addresses and ports of TCP and UDP packets.
#pragma once

#include "common.h"

HELPER(long, skb_load_bytes, const void *skb, __u32 offset, void *to, __u32 length);
HELPER(long, skb_store_bytes, void *skb, __u32 offset, const void *from, __u32 length, __u64 flags);
HELPER(long, csum_diff, const void *from, __u32 from_size, const void *to, __u32 to_size, __u32 seed);
HELPER(long, l3_csum_replace, void *skb, __u32 offset, __u64 from, __u64 to, __u64 size);
HELPER(long, l4_csum_replace, void *skb, __u32 offset, __u64 from, __u64 to, __u64 flags);

enum { ETH_P_IP = 0x0800, ETH_P_IPV6 = 0x86dd, TCP = 6, UDP = 17 };
// Offsets in an Ethernet frame with no IP options or extension headers. Other packets are left alone.
enum { IP = 14, IPV4_CHECKSUM = IP + 10, IPV4_SOURCE = IP + 12, IPV4_PORTS = IP + 20 };
enum { IPV6_SOURCE = IP + 8, IPV6_PORTS = IP + 40 };

struct header {
	struct end source;
	struct end destination;
	__u32 protocol;
};

INLINE int is_ipv4(const struct end *end)
{
	return !end->address[0] && !end->address[1] && end->address[2] == MAPPED;
}

// Returns whether this is TCP or UDP. `header` must be zeroed.
INLINE int read_header(struct __sk_buff *skb, struct header *header)
{
	__u8 start[10];
	__u16 ports[2] = {};
	if (skb_load_bytes(skb, IP, start, sizeof start))
		return 0;
	if (skb->protocol == swap16(ETH_P_IP)) {
		int is_fragment = (start[6] & 0x3f) | start[7];
		if (start[0] != 0x45 || is_fragment)
			return 0;
		header->protocol = start[9];
		header->source.address[2] = header->destination.address[2] = MAPPED;
		skb_load_bytes(skb, IPV4_SOURCE, &header->source.address[3], 4);
		skb_load_bytes(skb, IPV4_SOURCE + 4, &header->destination.address[3], 4);
		skb_load_bytes(skb, IPV4_PORTS, ports, sizeof ports);
	} else if (skb->protocol == swap16(ETH_P_IPV6)) {
		header->protocol = start[6];
		skb_load_bytes(skb, IPV6_SOURCE, header->source.address, 16);
		skb_load_bytes(skb, IPV6_SOURCE + 16, header->destination.address, 16);
		skb_load_bytes(skb, IPV6_PORTS, ports, sizeof ports);
	}
	header->source.port = ports[0];
	header->destination.port = ports[1];
	return header->protocol == TCP || header->protocol == UDP;
}

INLINE void write_header(struct __sk_buff *skb, const struct header *old, const struct header *new)
{
	__u32 change = csum_diff(old->source.address, 16, new->source.address, 16, 0);
	change = csum_diff(old->destination.address, 16, new->destination.address, 16, change);
	__u32 at_ports = IPV6_PORTS;
	if (skb->protocol == swap16(ETH_P_IP)) {
		at_ports = IPV4_PORTS;
		skb_store_bytes(skb, IPV4_SOURCE, &new->source.address[3], 4, 0);
		skb_store_bytes(skb, IPV4_SOURCE + 4, &new->destination.address[3], 4, 0);
		l3_csum_replace(skb, IPV4_CHECKSUM, 0, change, 0);
	} else {
		skb_store_bytes(skb, IPV6_SOURCE, new->source.address, 16, 0);
		skb_store_bytes(skb, IPV6_SOURCE + 16, new->destination.address, 16, 0);
	}
	__u16 ports[2] = { new->source.port, new->destination.port };
	skb_store_bytes(skb, at_ports, ports, sizeof ports, 0);

	__u32 at_checksum = at_ports + (old->protocol == TCP ? 16 : 6);
	__u64 flags = old->protocol == UDP ? BPF_F_MARK_MANGLED_0 : 0;
	l4_csum_replace(skb, at_checksum, 0, change, flags | BPF_F_PSEUDO_HDR);
	l4_csum_replace(skb, at_checksum, old->source.port, ports[0], flags | 2);
	l4_csum_replace(skb, at_checksum, old->destination.port, ports[1], flags | 2);
}
