// Times a stream's handshake and its first exchange, and copies its TLS hello.
#pragma once

#include "pieces.h"

enum { TLS_HANDSHAKE = 22 };
// A post-quantum hello has under 2,000 bytes.
#define HELLO_BYTES 8192

struct ring hellos SECTION(".maps");

INLINE __u8 direction_bit(int outbound)
{
	return outbound ? 2 : 1;
}

INLINE void note_payload(struct row *row, int outbound)
{
	row->speaker = direction_bit(outbound);
	row->speakers |= direction_bit(outbound);
}

INLINE void enter(struct stamp *stamp, enum phase phase)
{
	stamp->phase = phase;
	stamp->awaits = phase == PHASE_OVER ? 0 : phase == PHASE_ASKED ? direction_bit(stamp->role == MARK_ACCEPTED) : 3;
}

// Whether a packet with a payload can do without the clock. A retransmit cannot, so that its count is never behind.
INLINE int is_uneventful(struct stamp *stamp, __u32 seq, __u32 payload, int outbound)
{
	if (stamp->awaits & direction_bit(outbound))
		return 0;
	if (!outbound)
		return 1;
	if ((__s32)(seq - stamp->sent_until) < 0)
		return 0;
	stamp->sent_until = seq + payload;
	return 1;
}

INLINE __u32 micros_since(__u64 then, __u64 now)
{
	__u64 micros = now > then ? (now - then) / 1000 : 0;
	return micros >> 32 ? 0xffffffff : micros ?: 1;
}

INLINE void follow_exchange(struct __sk_buff *skb, struct stamp *stamp, const struct packet *packet,
			    struct row *row, int outbound, __u32 epoch, __u64 now)
{
	if (outbound == (stamp->role == MARK_ACCEPTED)) {
		// A server that speaks first has answered nothing.
		if (stamp->phase >= PHASE_HELLO)
			row->response_us = micros_since(stamp->phase_ns, now);
		enter(stamp, PHASE_OVER);
		return;
	}
	if (stamp->phase < PHASE_HELLO) {
		__u8 first = 0;
		skb_load_bytes(skb, packet->payload_offset, &first, 1);
		stamp->phase_ns = now;
		stamp->hello_seq = packet->seq;
		enter(stamp, first == TLS_HANDSHAKE ? PHASE_HELLO : PHASE_ASKED);
	}
	if (stamp->phase != PHASE_HELLO)
		return;
	__u32 offset = packet->seq - stamp->hello_seq;
	if (offset < HELLO_BYTES)
		copy_piece(&hellos, TABLE_HELLOS, skb, packet, offset, HELLO_BYTES, epoch, now);
	else
		enter(stamp, PHASE_ASKED);
}

INLINE void note_health(struct __sk_buff *skb, struct bpf_sock *socket, struct stamp *stamp,
			const struct packet *packet, struct row *row, int outbound, __u32 epoch, __u64 now)
{
	struct bpf_tcp_sock *tcp = tcp_sock(socket);
	if (tcp) {
		row->rtt_us = (tcp->srtt_us + 7) >> 3;
		row->retransmits = tcp->total_retrans;
	}
	if (stamp->phase == PHASE_CONNECTING && !outbound && packet->tcp_flags & TCP_SYN) {
		row->connect_us = micros_since(stamp->phase_ns, now);
		enter(stamp, PHASE_SILENT);
	}
	if (skb->len > packet->payload_offset && !(packet->tcp_flags & (TCP_SYN | TCP_RST))) {
		__u32 until = packet->seq + skb->len - packet->payload_offset;
		if (outbound && (!stamp->sent_until || (__s32)(until - stamp->sent_until) > 0))
			stamp->sent_until = until;
		note_payload(row, outbound);
		if (stamp->phase != PHASE_OVER)
			follow_exchange(skb, stamp, packet, row, outbound, epoch, now);
	}
	row->phase = stamp->phase;
}
