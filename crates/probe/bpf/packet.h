// Reads a packet's headers in place. In a cgroup program the data begins at the IP header.
#pragma once

#include "tables.h"

enum { TCP_FIN = 1, TCP_SYN = 2, TCP_RST = 4, TCP_ACK = 16 };
enum { IPV6_HOP_BY_HOP = 0, IPV6_ROUTING = 43, IPV6_DESTINATION = 60 };

// Senders use one at most; a longer chain is counted under the number of its next header.
#define MAX_EXTENSION_HEADERS 3

struct packet {
	__u64 bytes; // as they would be on the wire
	__u32 packets;
	__u32 payload_offset;
	__u32 seq, ack;
	__u16 src_port, dst_port;
	__u8 proto, tcp_flags;
};

// A pointer to `size` bytes at `offset`, if the packet has them.
INLINE void *bytes_at(struct __sk_buff *skb, __u64 offset, __u32 size)
{
	opaque(offset);
	if (offset > 0x3fff)
		return 0;
	void *start = (void *)(long)skb->data + offset;
	return start + size <= (void *)(long)skb->data_end ? start : 0;
}

// Returns the offset of the transport header, or zero if there is none.
INLINE __u32 read_network_header(struct __sk_buff *skb, struct packet *packet)
{
	// The packet's own protocol, never the socket's family: an IPv6 socket can carry IPv4.
	if (skb->protocol == swap16(ETH_P_IP)) {
		__u8 *ip = bytes_at(skb, 0, 20);
		if (!ip)
			return 0;
		packet->proto = ip[9];
		int later_fragment = (ip[6] & 0x1f) | ip[7];
		return later_fragment ? 0 : (ip[0] & 0xf) * 4;
	}
	__u8 *ip = bytes_at(skb, 0, 40);
	if (!ip)
		return 0;
	__u32 offset = 40;
	__u8 next = ip[6];
#pragma unroll
	for (int i = 0; i < MAX_EXTENSION_HEADERS; i++) {
		if (next != IPV6_HOP_BY_HOP && next != IPV6_ROUTING && next != IPV6_DESTINATION)
			break;
		__u8 *extension = bytes_at(skb, offset, 2);
		if (!extension)
			break;
		next = extension[0];
		offset += (extension[1] + 1) * 8;
	}
	packet->proto = next;
	return offset;
}

// Returns the length of the header, or zero for a protocol that is counted without ports.
INLINE __u32 read_transport_header(struct __sk_buff *skb, __u32 offset, struct packet *packet)
{
	if (packet->proto != IPPROTO_TCP && packet->proto != IPPROTO_UDP)
		return 0;
	__u16 *ports = bytes_at(skb, offset, 4);
	if (!ports)
		return 0;
	packet->src_port = swap16(ports[0]);
	packet->dst_port = swap16(ports[1]);
	if (packet->proto == IPPROTO_UDP)
		return 8;
	__u8 *tcp = bytes_at(skb, offset, 20);
	if (!tcp)
		return 0;
	packet->seq = swap32(((__u32 *)tcp)[1]);
	packet->ack = swap32(((__u32 *)tcp)[2]);
	packet->tcp_flags = tcp[13];
	return (tcp[12] >> 4) * 4;
}

// An offloaded buffer stands for many packets, each of which repeats the headers. One that came from a
// virtual machine has a segment size but no count yet.
INLINE void measure(struct __sk_buff *skb, __u32 headers, struct packet *packet)
{
	__u32 length = skb->len, segments = skb->gso_segs, segment_size = skb->gso_size;
	if (!segment_size || length <= headers)
		segments = 1;
	else if (!segments)
		segments = (length - headers + segment_size - 1) / segment_size;
	packet->payload_offset = headers;
	packet->packets = segments;
	packet->bytes = length + (__u64)(segments - 1) * headers;
}

INLINE void read_packet(struct __sk_buff *skb, struct packet *packet)
{
	__u32 headers = read_network_header(skb, packet);
	if (headers)
		headers += read_transport_header(skb, headers, packet);
	measure(skb, headers, packet);
}

INLINE void map_ipv4(__u32 *address, __u32 ipv4)
{
	address[2] = swap32(0xffff);
	address[3] = ipv4;
}

INLINE void ends_from_packet(struct __sk_buff *skb, const struct packet *packet, int outbound,
			     struct ends *ends)
{
	__u32 *src = outbound ? ends->local : ends->remote;
	__u32 *dst = outbound ? ends->remote : ends->local;
	ends->local_port = outbound ? packet->src_port : packet->dst_port;
	ends->remote_port = outbound ? packet->dst_port : packet->src_port;
	if (skb->protocol == swap16(ETH_P_IP)) {
		__u32 *ip = bytes_at(skb, 0, 20);
		if (ip) {
			map_ipv4(src, ip[3]);
			map_ipv4(dst, ip[4]);
		}
		return;
	}
	__u32 *ip = bytes_at(skb, 0, 40);
	if (ip) {
		__builtin_memcpy(src, ip + 2, 16);
		__builtin_memcpy(dst, ip + 6, 16);
	}
}

// A TCP socket knows its ends better than its packets do: outbound ones have already passed NAT.
INLINE void ends_from_socket(struct bpf_sock *socket, const struct packet *packet, int outbound,
			     struct ends *ends)
{
	// An aborted socket gives up its port before it sends the reset.
	__u32 port = socket->src_port;
	ends->local_port = port ?: outbound ? packet->src_port : packet->dst_port;
	ends->remote_port = swap16(socket->dst_port);
	if (socket->family != AF_INET) {
#pragma unroll
		for (int i = 0; i < 4; i++) {
			ends->local[i] = socket->src_ip6[i];
			ends->remote[i] = socket->dst_ip6[i];
		}
		if (ends->remote[0] | ends->remote[1] | (ends->remote[2] ^ swap32(0xffff)))
			return;
	}
	barrier();
	map_ipv4(ends->local, socket->src_ip4);
	map_ipv4(ends->remote, socket->dst_ip4);
}
