// Counts every packet that a socket of the watched cgroups sends or receives, and notes who owns
// the socket. Every program allows what it sees.

#include "calls.h"
#include "health.h"
#include "wire.h"

char program_license[] SECTION("license") = "Apache-2.0";

INLINE void describe(struct row *row, struct __sk_buff *skb, struct stamp *stamp, int outbound,
		     __u64 now)
{
	row->cookie = get_socket_cookie(skb);
	row->cgroup = skb_cgroup_id(skb);
	row->first_ns = now;
	row->marks = outbound ? MARK_SENT_FIRST : 0;
	if (!stamp)
		return;
	stamp->used = 1;
	stamp->cgroup = row->cgroup;
	row->pid = stamp->pid;
	row->uid = stamp->uid;
	row->netns = stamp->netns;
	__builtin_memcpy(row->comm, stamp->comm, sizeof(row->comm));
	row->marks |= stamp->role | stamp->released * MARK_RELEASED | stamp->thread * MARK_THREAD;
	// From the call on, because the conntrack entry to be joined was made some time after it.
	__u64 connect_ns = stamp->connect_ns;
	if (connect_ns && stamp->role == MARK_CONNECTED) {
		row->first_ns = connect_ns;
		row->marks |= MARK_OPENING;
		stamp->connect_ns = 0;
	}
}

INLINE void add(struct row *row, const struct packet *packet, int outbound)
{
	struct traffic *traffic = outbound ? &row->tx : &row->rx;
	__sync_fetch_and_add(&traffic->bytes, packet->bytes);
	__sync_fetch_and_add(&traffic->packets, packet->packets);
	// A socket that goes on sending has survived the reset, which was forged or met a stale peer.
	if (outbound && (row->tx.rst | row->rx.rst) && !(packet->tcp_flags & TCP_RST))
		row->tx.rst = row->rx.rst = 0;
	if (!outbound && row->tx.fin == FIN_UNANSWERED)
		row->tx.fin = FIN_SEEN;
	if (!(packet->tcp_flags & (TCP_SYN | TCP_RST)))
		traffic->plain = 1;
	if (!(packet->tcp_flags & (TCP_SYN | TCP_FIN | TCP_RST)))
		return;
	if (packet->tcp_flags & TCP_SYN)
		traffic->syn = 1;
	if (packet->tcp_flags & TCP_FIN)
		traffic->fin = outbound ? FIN_UNANSWERED : FIN_SEEN;
	if (packet->tcp_flags & TCP_RST)
		traffic->rst = 1;
}

// The usual packet: one of a busy stream, with a plain IP header. Reading the clock costs as much as
// all the rest, so such a stream does it once in a tick of the kernel's. Packets that open or close a
// connection are always timed, as are DNS answers.
INLINE int add_untimed(struct __sk_buff *skb, struct stamp *stamp, int outbound, __u32 epoch)
{
	__u64 slot = stamp->slot;
	__u32 index = slot, tick = jiffies64();
	if (unlikely(stamp->timed_tick != tick)) {
		stamp->timed_tick = tick;
		return 0;
	}
	__u8 *ip = (void *)(long)skb->data, *end = (void *)(long)skb->data_end;
	if (unlikely(slot >> 32 != epoch || stamp->asked_dns || ip + 40 > end))
		return 0;
	__u8 *tcp = ip + 20;
	__u32 headers = 20;
	if (ip[0] != 0x45) {
		if (ip[0] >> 4 != 6 || ip[6] != IPPROTO_TCP || ip + 60 > end)
			return 0;
		tcp = ip + 40;
		headers = 40;
	}
	if (unlikely(tcp[13] & (TCP_SYN | TCP_FIN | TCP_RST) || *(__u16 *)tcp == swap16(DNS_PORT)))
		return 0;
	struct packet packet = {};
	headers += (tcp[12] >> 4) * 4;
	__u32 length = skb->len;
	if (length > headers && unlikely(!is_uneventful(stamp, swap32(*(__u32 *)(tcp + 4)), length - headers, outbound)))
		return 0;
	measure(skb, headers, &packet);
	struct row *row = map_lookup_elem(&page, &index);
	if (unlikely(!row || row->tx.fin || row->rx.fin))
		return 0;
	add(row, &packet, outbound);
	if (length > headers)
		note_payload(row, outbound);
	return 1;
}

// Two CPUs may each take a row for one socket. The agent adds them up.
INLINE struct row *stream_row(struct __sk_buff *skb, struct bpf_sock *socket, struct stamp *stamp,
			      const struct packet *packet, int outbound, __u32 epoch, __u64 now)
{
	__u64 slot = stamp->slot;
	__u32 index = slot;
	if (slot >> 32 == epoch)
		return map_lookup_elem(&page, &index);

	struct row *row = take_page_row(epoch, skb_cgroup_id(skb), &index);
	if (!row)
		return 0;
	describe(row, skb, stamp, outbound, now);
	ends_from_socket(socket, packet, outbound, &row->ends);
	row->kind = KIND_STREAM;
	row->proto = IPPROTO_TCP;
	row->tcp_state = socket->state;
	stamp->slot = (__u64)epoch << 32 | index;
	return row;
}

// Summaries of one cgroup that keep their local address. A sender can make up any number of those.
#define MAX_SUMMARIES 64

INLINE int is_mapped(const __u32 *ip)
{
	return !(ip[0] | ip[1]) && ip[2] == swap32(0xffff);
}

INLINE int is_on_loopback(const __u32 *ip)
{
	return is_mapped(ip) ? swap32(ip[3]) >> 24 == 127 : !(ip[0] | ip[1] | ip[2]) && ip[3] == swap32(1);
}

// A raw socket gets a copy of every packet of its protocol, whoever that is meant for.
INLINE int may_be_overheard(enum kind kind, const struct packet *packet, int outbound)
{
	__u8 proto = packet->proto;
	return kind == KIND_RAW && !outbound &&
	       (proto == IPPROTO_TCP || proto == IPPROTO_UDP || proto == IPPROTO_ICMP || proto == IPPROTO_ICMPV6);
}

// Keeps the protocol, the local address, and whether the peer is on loopback.
INLINE void blur(struct ends *ends)
{
	__u32 *remote = ends->remote;
	int is_ipv4 = is_mapped(remote), is_loopback = is_on_loopback(remote);
	__u32 last = !is_loopback ? 0 : is_ipv4 ? swap32(0x7f000001) : swap32(1);
	remote[0] = remote[1] = 0;
	remote[2] = is_ipv4 ? swap32(0xffff) : 0;
	remote[3] = last;
	if (is_loopback)
		__builtin_memcpy(ends->local, remote, sizeof(ends->local));
	ends->local_port = ends->remote_port = 0;
	ends->tag = 0;
}

INLINE struct row *shared_row(struct __sk_buff *skb, struct bpf_sock *socket, struct stamp *stamp,
			      const struct packet *packet, int outbound, __u32 epoch, __u64 now,
			      enum kind kind)
{
	__u8 proto = kind == KIND_STREAM ? IPPROTO_TCP : packet->proto;
	struct key key = { .cookie = get_socket_cookie(skb), .proto = proto };
	if (kind == KIND_STREAM)
		ends_from_socket(socket, packet, outbound, &key.ends);
	else
		ends_from_packet(skb, packet, outbound, &key.ends);
	if (kind == KIND_DATAGRAM && packet->proto == IPPROTO_UDP)
		key.ends.tag = socket->src_port;
	// Behind a redirect, the listener's answer leaves with the address that the client dialled.
	if (kind == KIND_HANDSHAKE) {
		key.ends.tag = outbound ? packet->ack : packet->seq + !!(packet->tcp_flags & TCP_SYN);
		__builtin_memset(key.ends.local, 0, sizeof(key.ends.local));
		key.ends.local_port = 0;
	}
	struct row *row = find_shared_row(epoch, &key);
	if (row)
		return row;

	struct row fresh = { .ends = key.ends, .kind = kind, .proto = proto, .tcp_state = socket->state };
	if (kind == KIND_HANDSHAKE)
		ends_from_packet(skb, packet, outbound, &fresh.ends);
	__u64 cgroup = skb_cgroup_id(skb);
	int has_room = is_on_loopback(key.ends.remote) ? has_shared_room(epoch, cgroup, TABLE_LOOPBACK) :
						     has_shared_room(epoch, cgroup, TABLE_SHARED);
	if (!has_room) {
		if (may_be_overheard(kind, packet, outbound))
			return 0;
		blur(&fresh.ends);
		key.cookie = cgroup;
		key.ends = fresh.ends;
		key.proto = KIND_SUMMARY << 8 | proto;
		row = find_shared_row(epoch, &key);
		if (row)
			return row;
		if (!take_share(cgroup, epoch, TABLE_SUMMARIES, 1, MAX_SUMMARIES)) {
			__builtin_memcpy(fresh.ends.local, fresh.ends.remote, sizeof(fresh.ends.local));
			key.ends = fresh.ends;
		}
		// Its socket keeps all that it has yet to tell.
		fresh.kind = KIND_SUMMARY;
		stamp = 0;
	}
	describe(&fresh, skb, stamp, outbound, now);
	return add_shared_row(epoch, &key, &fresh);
}

INLINE enum kind kind_of(struct bpf_sock *socket)
{
	__u32 type = socket->type;
	if (type == SOCK_RAW)
		return KIND_RAW;
	if (type != SOCK_STREAM || socket->protocol != IPPROTO_TCP)
		return KIND_DATAGRAM;
	return socket->state == BPF_TCP_LISTEN ? KIND_HANDSHAKE : KIND_STREAM;
}

// A SYN tells what the hook on connect() would have, where there is none.
INLINE void note_opening(struct stamp *stamp, const struct packet *packet, __u64 now)
{
	// Conntrack may have seen the SYN first, but no longer ago than this.
	const __u64 lead_ns = 1000000;
	int has_hook = stamp->role == MARK_CONNECTED && stamp->connect_ns;
	if (!has_hook && stamp->first_seq != packet->seq) {
		stamp->role = MARK_CONNECTED;
		stamp->slot = 0;
		if (stamp->connect_ns + lead_ns < now)
			stamp->connect_ns = now - lead_ns;
	}
	if (stamp->first_seq != packet->seq) {
		stamp->phase_ns = now;
		stamp->sent_until = 0;
		enter(stamp, PHASE_CONNECTING);
	}
	stamp->first_seq = packet->seq;
}

// Takes a row to say that a socket's traffic goes elsewhere than to the address that it dialled.
INLINE void note_rewrite(struct bpf_sock *socket, const struct stamp *stamp, const struct packet *packet,
			 const struct row *of, __u32 epoch)
{
	struct ends ends = of->ends;
	if (of->kind == KIND_DATAGRAM && socket->dst_port)
		ends_from_socket(socket, packet, 1, &ends);
	__u32 index, difference = ends.remote_port ^ stamp->dialled_port;
#pragma unroll
	for (int i = 0; i < 4; i++)
		difference |= ends.remote[i] ^ stamp->dialled[i];
	struct row *row = difference ? take_page_row(epoch, of->cgroup, &index) : 0;
	if (!row)
		return;
	row->cookie = of->cookie;
	row->kind = KIND_REWRITE;
	row->ends = ends;
	__builtin_memcpy(row->ends.local, stamp->dialled, sizeof(stamp->dialled));
	row->ends.local_port = stamp->dialled_port;
}

INLINE void note_sent(struct bpf_sock *socket, struct stamp *stamp, const struct packet *packet,
		      const struct row *row, __u32 epoch)
{
	if (packet->dst_port == DNS_PORT)
		stamp->asked_dns = 1;
	if (!stamp->dialled_port)
		return;
	if (stamp->dialled_port == DNS_PORT)
		stamp->resolver_port = packet->dst_port;
	if (!row->tx.packets && (row->kind == KIND_DATAGRAM || row->marks & MARK_OPENING))
		note_rewrite(socket, stamp, packet, row, epoch);
	if (!socket->dst_port)
		stamp->dialled_port = 0;
}

// A function of its own, so that its many variables cost the usual packet nothing. With its caller's,
// they must fit 512 bytes, to which Linux 6.1 rounds each frame up by 32. So the wire check is called apart.
static __attribute__((noinline)) void count_timed(struct __sk_buff *skb, struct bpf_sock *socket,
						  struct stamp *stamp, __u32 epoch, int outbound)
{
	enum kind kind = kind_of(socket);
	if (!stamp)
		stamp = stamp_of(socket);
	if (stamp && kind == KIND_HANDSHAKE && stamp->role != MARK_ACCEPTED) {
		stamp->role = MARK_ACCEPTED;
		stamp->slot = 0;
		stamp->connect_ns = 0;
		stamp->sent_until = 0;
		enter(stamp, PHASE_SILENT);
	}

	struct packet packet = {};
	read_packet(skb, &packet);
	__u64 now = ktime_get_ns();
	if (outbound && stamp && kind == KIND_STREAM && (packet.tcp_flags & (TCP_SYN | TCP_ACK)) == TCP_SYN)
		note_opening(stamp, &packet, now);
	struct row *row = 0;
	if (stamp && kind == KIND_STREAM)
		row = stream_row(skb, socket, stamp, &packet, outbound, epoch, now);
	if (!row)
		row = shared_row(skb, socket, stamp, &packet, outbound, epoch, now, kind);
	if (row) {
		if (outbound && stamp && (kind == KIND_STREAM || kind == KIND_DATAGRAM))
			note_sent(socket, stamp, &packet, row, epoch);
		add(row, &packet, outbound);
		row->last_ns = now;
		if (stamp && row->kind == KIND_STREAM)
			note_health(skb, socket, stamp, &packet, row, outbound, epoch, now);
	} else if (!may_be_overheard(kind, &packet, outbound)) {
		count_overflow(epoch, packet.bytes, packet.packets);
	}
	if (!outbound && (kind == KIND_STREAM || kind == KIND_DATAGRAM))
		capture_dns(skb, socket, stamp, &packet, epoch, now);
}

INLINE int count(struct __sk_buff *skb, int outbound)
{
	struct bpf_sock *socket = skb->sk;
	if (unlikely(!socket || !(socket = sk_fullsock(socket))))
		return ALLOW;
	__u32 epoch = current_epoch();
	if (unlikely(!epoch))
		return ALLOW;
	if (outbound)
		spend();
	struct stamp *stamp = sk_storage_get(&stamps, socket, 0, 0);
	if (!unlikely(!stamp || kind_of(socket) != KIND_STREAM || !add_untimed(skb, stamp, outbound, epoch)))
		return ALLOW;
	// The kernel sends resets, echo replies and neighbour discovery from raw sockets of its own,
	// whose cgroup says nothing about the traffic. Those never receive, and so never get a stamp.
	if (outbound && !stamp && kind_of(socket) == KIND_RAW) {
		report_icmp_error(skb);
		return ALLOW;
	}
	count_timed(skb, socket, stamp, epoch, outbound);
	if (outbound && allowance > 0)
		offer_packet(skb, ktime_get_ns());
	return ALLOW;
}

SECTION("cgroup_skb/ingress") int pw_ingress(struct __sk_buff *skb)
{
	return count(skb, 0);
}

SECTION("cgroup_skb/egress") int pw_egress(struct __sk_buff *skb)
{
	return count(skb, 1);
}
