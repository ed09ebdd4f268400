// Copies the DNS answers that a socket receives.
#pragma once

#include "pieces.h"

enum { DNS_PORT = 53 };

struct ring dns_answers SECTION(".maps");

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
	int copied = copy_piece(&dns_answers, TABLE_DNS, skb, packet, packet->seq, 65535, epoch, now);
	struct ledger *ledger = copied ? 0 : ledger_of(epoch);
	if (ledger)
		__sync_fetch_and_add(&ledger->dns_dropped, 1);
}
