// Copies a packet's payload to a ring buffer. It is parsed in user space.
#pragma once

#include "packet.h"

// src/layout.rs mirrors this. `length` bytes of payload follow it.
struct piece {
	__u64 cookie, cgroup, at_ns;
	__u32 seq;    // for a hello, counted from its first byte
	__u16 length; // zero if the payload could not be read
	__u16 is_stream;
};

// Room for 3,800 ordinary DNS answers or 1,000 post-quantum hellos. Each ring is emptied ten times a second.
#define RING_BYTES (2 << 20)
// Once a ring is half full, it is only for the cgroups that have put less into it in this epoch.
#define MODEST_BYTES (128 << 10)

struct ring {
	NUMBER(type, BPF_MAP_TYPE_RINGBUF);
	NUMBER(max_entries, RING_BYTES);
};

// `room` must be a constant, as the size of a reservation is.
INLINE int copy_into(struct ring *ring, struct __sk_buff *skb, const struct packet *packet, __u32 seq,
		     __u64 length, __u32 room, __u64 now)
{
	struct piece *piece = ringbuf_reserve(ring, sizeof(*piece) + room, 0);
	if (!piece)
		return 0;
	piece->cookie = get_socket_cookie(skb);
	piece->cgroup = skb_cgroup_id(skb);
	piece->at_ns = now;
	piece->seq = seq;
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

// Copies up to `most` bytes, which is a constant. Returns whether there was room.
INLINE int copy_piece(struct ring *ring, enum table table, struct __sk_buff *skb, const struct packet *packet,
		      __u32 seq, __u32 most, __u32 epoch, __u64 now)
{
	__u64 length = skb->len - packet->payload_offset;
	if (length > most)
		length = most;
	__u32 room = length <= 520 ? 520 : length <= 2048 ? 2048 : length <= 4096 ? 4096 : most;
	if (!take_share(skb_cgroup_id(skb), epoch, table, room, MODEST_BYTES) &&
	    ringbuf_query(ring, BPF_RB_AVAIL_DATA) > RING_BYTES / 2)
		return 0;
	if (length <= 520)
		return copy_into(ring, skb, packet, seq, length, 520, now);
	if (length <= 2048)
		return copy_into(ring, skb, packet, seq, length, 2048, now);
	if (length <= 4096)
		return copy_into(ring, skb, packet, seq, length, 4096, now);
	return copy_into(ring, skb, packet, seq, length, most, now);
}
