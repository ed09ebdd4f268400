// Copies the DNS answers that a socket receives to a ring buffer. They are parsed in user space.
#pragma once

#include "packet.h"

enum { DNS_PORT = 53 };

// src/layout.rs mirrors this. `length` bytes of payload follow it.
struct dns_piece {
	__u64 cookie, cgroup, at_ns;
	__u32 seq;
	__u16 length; // zero if the payload could not be read
	__u16 is_stream;
};

// Room for 3,800 ordinary answers, and it is emptied ten times a second.
#define DNS_RING_BYTES (2 << 20)
// Once the ring is half full, it is only for the cgroups that have put less into it in this epoch.
#define MODEST_DNS_BYTES (128 << 10)

struct {
	NUMBER(type, BPF_MAP_TYPE_RINGBUF);
	NUMBER(max_entries, DNS_RING_BYTES);
} dns_answers SECTION(".maps");

// `room` must be a constant, as the size of a reservation is.
INLINE int copy_piece(struct __sk_buff *skb, const struct packet *packet, __u64 length, __u32 room, __u64 now)
{
	struct dns_piece *piece = ringbuf_reserve(&dns_answers, sizeof(*piece) + room, 0);
	if (!piece)
		return 0;
	piece->cookie = get_socket_cookie(skb);
	piece->cgroup = skb_cgroup_id(skb);
	piece->at_ns = now;
	piece->seq = packet->seq;
	piece->is_stream = packet->proto == IPPROTO_TCP;
	piece->length = 0;
	// Written so that the verifier can see that the length is from 1 to `room`.
	__u64 last = length - 1;
	opaque(last);
	if (last < room && !skb_load_bytes(skb, packet->payload_offset, piece + 1, last + 1))
		piece->length = length;
	ringbuf_submit(piece, BPF_RB_NO_WAKEUP);
	return 1;
}

// Anyone can send from port 53, so only a socket that has asked is believed.
INLINE void capture_dns(struct __sk_buff *skb, struct bpf_sock *socket, const struct stamp *stamp,
			const struct packet *packet, __u32 epoch, __u64 now)
{
	int is_from_resolver = packet->src_port == DNS_PORT ||
			       (stamp && stamp->resolver_port && packet->src_port == stamp->resolver_port);
	if (!is_from_resolver || skb->len <= packet->payload_offset)
		return;
	if (!(stamp && stamp->asked_dns) && socket->dst_port != swap16(DNS_PORT))
		return;
	__u64 length = skb->len - packet->payload_offset;
	__u32 room = length <= 512 ? 512 : length <= 4096 ? 4096 : 65535;
	int copied;
	if (!take_share(skb_cgroup_id(skb), epoch, TABLE_DNS, room, MODEST_DNS_BYTES) &&
	    ringbuf_query(&dns_answers, BPF_RB_AVAIL_DATA) > DNS_RING_BYTES / 2)
		copied = 0;
	else if (length <= 512)
		copied = copy_piece(skb, packet, length, 512, now);
	else if (length <= 4096)
		copied = copy_piece(skb, packet, length, 4096, now);
	else
		copied = copy_piece(skb, packet, length, 65535, now);
	struct ledger *ledger = copied ? 0 : ledger_of(epoch);
	if (ledger)
		__sync_fetch_and_add(&ledger->dns_dropped, 1);
}
