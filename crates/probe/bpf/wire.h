// The wire check: what a packet looks like as it leaves the node, after every NAT.
//
// The egress hook offers a packet under a fingerprint that NAT leaves alone. A packet socket's filter
// looks each departing packet up among the offers. The kernel copies every packet for such a socket,
// so the agent keeps it open only while an allowance of packets lasts.
#pragma once

#include "packet.h"

enum { PACKET_OUTGOING = 4 };
enum { IPPROTO_ICMP = 1, IPPROTO_ICMPV6 = 58 };

enum sighting_kind {
	SIGHTING_OFFERED = 1, // a socket's packet
	SIGHTING_OTHER,	      // one that was not offered
	SIGHTING_OTHER_SYN,
	SIGHTING_REFUSAL,    // an ICMP error about the packet in `wire`, which was not wanted
	SIGHTING_UNREACHABLE // or which found no way
};

// src/layout.rs mirrors this. In both `ends`, the local one is the packet's source.
struct sighting {
	__u64 cookie, at_ns;
	struct ends sent, wire;
	__u32 kind, proto;
};

struct fingerprint {
	__u32 id; // IPv4's, or IPv6's flow label
	__u16 proto, is_syn;
	__u8 bytes[16]; // TCP's sequence numbers, or the start of the payload
};

struct offer {
	__u64 cookie, at_ns; // no cookie once the offer is void
	struct ends sent;
	__u64 left_as; // the digest of its ends at the latest device that sent it
};

// An offer outlasts the search for a neighbour's address.
#define OFFER_NS 3000000000ULL
#define RECENT_SLOTS 4096

// Packets that may still pay for the check. The agent sets it.
volatile __s64 allowance;

struct {
	NUMBER(type, BPF_MAP_TYPE_LRU_HASH);
	NUMBER(max_entries, 4096);
	TYPE(key, struct fingerprint);
	TYPE(value, struct offer);
} offers SECTION(".maps");

struct {
	NUMBER(type, BPF_MAP_TYPE_ARRAY);
	NUMBER(max_entries, RECENT_SLOTS);
	TYPE(key, __u32);
	TYPE(value, __u64);
} recent SECTION(".maps");

// Room for more than one allowance gives. What finds none has merely not been seen.
struct {
	NUMBER(type, BPF_MAP_TYPE_RINGBUF);
	NUMBER(max_entries, 256 << 10);
} sightings SECTION(".maps");

// Wakes the agent when the allowance is spent. The size is a page's, on any architecture.
struct {
	NUMBER(type, BPF_MAP_TYPE_RINGBUF);
	NUMBER(max_entries, 64 << 10);
} spent SECTION(".maps");

// Returns whether the check is on.
INLINE int spend(void)
{
	if (likely(allowance <= 0))
		return 0;
	__sync_fetch_and_add(&allowance, -1);
	void *bell = allowance <= 0 ? ringbuf_reserve(&spent, 1, 0) : 0;
	if (bell)
		ringbuf_submit(bell, BPF_RB_FORCE_WAKEUP);
	return 1;
}

// Reads the IP header at `offset` and the ports after it, by copying: a socket's filter cannot read in
// place. Returns the offset of the transport header, or zero.
INLINE __u32 copy_headers(struct __sk_buff *skb, __u32 offset, struct ends *ends, struct fingerprint *print)
{
	__u32 ip[5];
	__u8 *byte = (__u8 *)ip;
	if (skb_load_bytes(skb, offset, ip, sizeof(ip)))
		return 0;
	if (skb->protocol == swap16(ETH_P_IP)) {
		if ((byte[6] & 0x1f) | byte[7])
			return 0;
		map_ipv4(ends->local, ip[3]);
		map_ipv4(ends->remote, ip[4]);
		print->id = byte[4] << 8 | byte[5];
		print->proto = byte[9];
		offset += (byte[0] & 0xf) * 4;
	} else {
		if (skb->protocol != swap16(ETH_P_IPV6) || skb_load_bytes(skb, offset + 8, ends, 32))
			return 0;
		print->id = swap32(ip[0]) & 0xfffff;
		print->proto = byte[6];
		offset += 40;
	}
	__u16 ports[2];
	if (skb_load_bytes(skb, offset, ports, sizeof(ports)))
		return 0;
	if (print->proto == IPPROTO_TCP || print->proto == IPPROTO_UDP) {
		ends->local_port = swap16(ports[0]);
		ends->remote_port = swap16(ports[1]);
	}
	return offset;
}

INLINE int is_icmp(const struct fingerprint *print)
{
	return print->proto == IPPROTO_ICMP || print->proto == IPPROTO_ICMPV6;
}

// Leaves out the ports, the checksum and an echo's identifier, and the length, which offload changes.
INLINE void finish_fingerprint(struct __sk_buff *skb, __u32 offset, struct fingerprint *print)
{
	if (print->proto == IPPROTO_TCP) {
		__u8 flags = 0;
		skb_load_bytes(skb, offset + 13, &flags, 1);
		skb_load_bytes(skb, offset + 4, print->bytes, 8);
		print->is_syn = flags & TCP_SYN;
		return;
	}
	offset += is_icmp(print) ? 6 : 8;
	if (skb->len <= offset)
		return;
	__u64 last = skb->len - offset - 1;
	opaque(last);
	if (last >= sizeof(print->bytes))
		last = sizeof(print->bytes) - 1;
	skb_load_bytes(skb, offset, print->bytes, last + 1);
}

INLINE __u64 digest(const struct ends *ends, __u64 hash)
{
#pragma unroll
	for (int i = 0; i < 9; i++)
		hash = (hash ^ ((const __u32 *)ends)[i]) * 0x9e3779b97f4a7c15ULL;
	return hash;
}

// False for a tuple that has had its turn in this second. An opening always has one.
INLINE int has_a_turn(const struct ends *ends, const struct fingerprint *print, __u64 cookie, __u64 now)
{
	__u64 hash = digest(ends, cookie << 32 ^ now >> 30);
	__u32 slot = (hash >> 32) % RECENT_SLOTS;
	__u64 *latest = map_lookup_elem(&recent, &slot);
	if (!latest || (*latest == hash && !print->is_syn))
		return 0;
	*latest = hash;
	return 1;
}

INLINE void report(enum sighting_kind kind, __u32 proto, const struct offer *offer, const struct ends *wire)
{
	struct sighting *sighting = ringbuf_reserve(&sightings, sizeof(*sighting), 0);
	if (!sighting)
		return;
	*sighting = (struct sighting){ offer->cookie, offer->at_ns, offer->sent, *wire, kind, proto };
	ringbuf_submit(sighting, BPF_RB_NO_WAKEUP);
}

static __attribute__((noinline)) void offer_packet(struct __sk_buff *skb, __u64 now)
{
	struct offer offer = { .cookie = get_socket_cookie(skb), .at_ns = now };
	struct fingerprint print = {};
	__u32 offset = copy_headers(skb, 0, &offer.sent, &print);
	if (!offset)
		return;
	finish_fingerprint(skb, offset, &print);
	// Even a packet that is not offered must not pass for another's that it resembles.
	struct offer *twin = map_lookup_elem(&offers, &print);
	if (twin && now < twin->at_ns + OFFER_NS) {
		if (twin->cookie != offer.cookie || digest(&twin->sent, 0) != digest(&offer.sent, 0))
			twin->cookie = 0;
		twin->left_as = 0;
		return;
	}
	if (has_a_turn(&offer.sent, &print, offer.cookie, now))
		map_update_elem(&offers, &print, &offer, BPF_ANY);
}

// No socket's hook sees "destination unreachable", which quotes the packet that it is about.
static __attribute__((noinline)) void report_icmp_error(struct __sk_buff *skb)
{
	struct offer quoted = {};
	struct fingerprint print = {};
	__u8 type_and_code[2];
	__u32 offset = copy_headers(skb, 0, &quoted.sent, &print);
	if (!offset || !is_icmp(&print) || skb_load_bytes(skb, offset, type_and_code, 2))
		return;
	int is_ipv4 = print.proto == IPPROTO_ICMP;
	__u32 code = 1 << (type_and_code[1] & 15);
	// IPv4's code 4 only asks for smaller packets.
	if (type_and_code[0] != (is_ipv4 ? 3 : 1) || (is_ipv4 && code == 1 << 4))
		return;
	// No such protocol or port, or prohibited.
	__u32 refusals = is_ipv4 ? 1 << 2 | 1 << 3 | 1 << 9 | 1 << 10 | 1 << 13 : 1 << 1 | 1 << 4 | 1 << 5 | 1 << 6;
	if (!copy_headers(skb, offset + 8, &quoted.sent, &print))
		return;
	quoted.at_ns = ktime_get_ns();
	report(code & refusals ? SIGHTING_REFUSAL : SIGHTING_UNREACHABLE, print.proto, &quoted, &quoted.sent);
}

// The packet socket's filter, which lets nothing through to the agent.
SECTION("socket") int pw_wire(struct __sk_buff *skb)
{
	int is_on = spend();
	struct offer seen = {};
	struct fingerprint print = {};
	__u32 offset = copy_headers(skb, 0, &seen.sent, &print);
	if (!offset)
		return 0;
	if (is_icmp(&print))
		report_icmp_error(skb);
	finish_fingerprint(skb, offset, &print);
	// An offer stands after the allowance has gone, since its packet may have another device to pass.
	struct offer *offer = map_lookup_elem(&offers, &print);
	if (skb->pkt_type != PACKET_OUTGOING) {
		// Another host has changed it and sent it back, as a load balancer does.
		if (offer && offer->left_as && offer->left_as != digest(&seen.sent, 1))
			offer->cookie = 0;
		return 0;
	}
	seen.at_ns = ktime_get_ns();
	if (offer && seen.at_ns < offer->at_ns + OFFER_NS) {
		offer->left_as = digest(&seen.sent, 1);
		if (offer->cookie)
			report(SIGHTING_OFFERED, print.proto, offer, &seen.sent);
	} else if (is_on && has_a_turn(&seen.sent, &print, 0, seen.at_ns)) {
		report(print.is_syn ? SIGHTING_OTHER_SYN : SIGHTING_OTHER, print.proto, &seen, &seen.sent);
	}
	return 0;
}
