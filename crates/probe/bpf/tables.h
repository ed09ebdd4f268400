// The tables that the programs fill and the agent empties. src/layout.rs mirrors these structs.
//
// Counters belong to an epoch, not to a socket, so nothing depends on seeing a socket close. Every
// table has two halves. The programs write to the half that the epoch's lowest bit selects, while
// the agent reads the other.
#pragma once

#include "shares.h"

// What a row is about.
enum kind {
	KIND_STREAM = 1, // a TCP socket
	KIND_HANDSHAKE,	 // one client's packets at a TCP listener
	KIND_DATAGRAM,	 // one peer of a UDP or ping socket
	KIND_RAW,	 // one peer of a raw socket
	KIND_RELEASE,	 // no traffic: the last descriptor of a socket was closed
	KIND_REWRITE,	 // no traffic: a socket dialled the local end, and was given the remote one
	KIND_SUMMARY,	 // all that one cgroup had no share for
};

enum mark {
	MARK_CONNECTED = 1,  // the socket called connect()
	MARK_ACCEPTED = 2,   // the socket came from a listener
	MARK_RELEASED = 4,   // its last descriptor has been closed
	MARK_THREAD = 8,     // `comm` is a thread's name, which may not be its process's
	MARK_OPENING = 16,   // the row begins at the connect() call
	MARK_SENT_FIRST = 32 // the row's first packet was outbound
};

// How far a stream has got with its first exchange. A socket that is older than the agent has none to time.
enum phase {
	PHASE_OVER,
	PHASE_CONNECTING,
	PHASE_SILENT, // neither end has sent a byte
	PHASE_HELLO,  // the client's bytes are still being copied
	PHASE_ASKED,  // the server has yet to answer them
};

enum { FIN_SEEN = 1, FIN_UNANSWERED = 2 };

// Each flag has its own byte, so that two CPUs never overwrite each other's.
struct traffic {
	__u64 bytes;
	__u32 packets;
	__u8 syn, fin, rst, plain;
};

// IPv4 addresses are stored in their mapped form, and ports in host order.
struct ends {
	__u32 local[4], remote[4];
	__u16 local_port, remote_port;
	// A handshake's first sequence number, which tells reuses of one tuple apart. For a datagram,
	// the socket's own port, which NAT may have changed in the packet.
	__u32 tag;
};

struct row {
	__u64 cookie, cgroup, netns;
	__u64 first_ns, last_ns;
	struct traffic tx, rx;
	struct ends ends;
	__u32 pid;
	__u8 kind, proto, marks, tcp_state;
	char comm[16];
	__u32 uid;
	__u16 phase;
	__u8 speaker, speakers; // the direction bits of its latest payload, and of all
	__u32 connect_us, response_us, rtt_us; // zero if unknown
	__u32 retransmits;		       // since the socket was made
};

struct key {
	__u64 cookie;
	struct ends ends;
	__u64 proto;
};

// What is remembered about a socket. Accepted sockets start with a copy of their listener's.
struct stamp {
	__u64 slot; // epoch << 32 | the index of its row in `page`; one word, so never read torn
	__u64 connect_ns;
	__u64 netns;
	__u32 pid;
	__u32 timed_tick; // the jiffy in which a packet last read the clock
	__u32 sent_until; // the sequence number after all that it has sent
	__u8 awaits;	  // a bit for each direction in which a payload would change the phase
	__u8 phase, role, released, thread, used, asked_dns;
	char comm[16];
	__u16 dialled_port;  // zero if what it dialled is not known
	__u16 resolver_port; // where its questions for port 53 really go
	__u32 dialled[4];
	__u32 first_seq; // of its latest SYN
	__u32 sender;	 // the thread that addresses its datagrams
	__u32 cgroup;	 // the low half of its id, once it has had a row
	__u32 uid;
	__u32 hello_seq;
	__u64 phase_ns; // of its first SYN, and then of the client's first byte
};

#define SEVERAL_SENDERS 0xffffffffU

struct ledger {
	struct bpf_spin_lock lock;
	__u32 rows_used;
	__u64 overflow_bytes, overflow_packets;
	__u64 dns_dropped;
	__u32 shared_used; // also lets the agent skip an empty hash without walking it
	__u32 refused;	   // a cgroup has had no share left, so closes may be missing
};

// The size of one half of each table. The loader sets it, and sizes the maps to match.
const volatile __u32 rows_per_half = 1;

struct {
	NUMBER(type, BPF_MAP_TYPE_SK_STORAGE);
	NUMBER(map_flags, BPF_F_NO_PREALLOC | BPF_F_CLONE);
	TYPE(key, int);
	TYPE(value, struct stamp);
} stamps SECTION(".maps");

// The epoch of each half, and which half is in use. The agent changes only one of them at a time,
// and so never the one that is being read.
volatile struct {
	__u32 epochs[2];
	__u32 half;
} current SECTION(".data");

struct empty_map {
	NUMBER(type, BPF_MAP_TYPE_ARRAY);
	NUMBER(max_entries, 1);
	NUMBER(key_size, sizeof(__u32));
	NUMBER(value_size, sizeof(__u32));
};

// No program reads this. An update of a map of maps returns only when every running program has
// finished, and from then on the old half is the agent's alone.
struct {
	NUMBER(type, BPF_MAP_TYPE_ARRAY_OF_MAPS);
	NUMBER(max_entries, 1);
	NUMBER(key_size, sizeof(__u32));
	NUMBER(value_size, sizeof(__u32));
	struct empty_map *values[];
} fence SECTION(".maps");

struct {
	NUMBER(type, BPF_MAP_TYPE_ARRAY);
	NUMBER(max_entries, 2);
	TYPE(key, __u32);
	TYPE(value, struct ledger);
} ledgers SECTION(".maps");

// Rows that one socket finds by index, with no hashing. The agent zeroes them after reading.
struct {
	NUMBER(type, BPF_MAP_TYPE_ARRAY);
	NUMBER(max_entries, 2);
	TYPE(key, __u32);
	TYPE(value, struct row);
} page SECTION(".maps");

// Rows of sockets that have many peers, and whatever finds the page full. Not LRU: an eviction
// would lose counts without a trace.
struct shared_map {
	NUMBER(type, BPF_MAP_TYPE_HASH);
	NUMBER(max_entries, 1);
	TYPE(key, struct key);
	TYPE(value, struct row);
} shared_even SECTION(".maps"), shared_odd SECTION(".maps");

// Zero before the agent has begun the first epoch.
INLINE __u32 current_epoch(void)
{
	return current.epochs[current.half & 1];
}

INLINE struct ledger *ledger_of(__u32 epoch)
{
	__u32 half = epoch & 1;
	return map_lookup_elem(&ledgers, &half);
}

// Hands out the next row of the page. A lock, because Linux 5.10 has no fetch-and-add.
INLINE struct row *take_page_row(__u32 epoch, __u32 cgroup, __u32 *index)
{
	struct ledger *ledger = ledger_of(epoch);
	__u32 size = rows_per_half;
	if (!ledger || !may_take_row(cgroup, epoch, TABLE_PAGE, ledger->rows_used, size))
		return 0;
	spin_lock(&ledger->lock);
	__u32 taken = ledger->rows_used++;
	spin_unlock(&ledger->lock);
	if (taken >= size)
		return 0;
	*index = (epoch & 1) * size + taken;
	return map_lookup_elem(&page, index);
}

INLINE struct row *find_shared_row(__u32 epoch, const struct key *key)
{
	if (epoch & 1)
		return map_lookup_elem(&shared_odd, key);
	barrier();
	return map_lookup_elem(&shared_even, key);
}

INLINE int has_shared_room(__u32 epoch, __u32 cgroup, enum table table)
{
	struct ledger *ledger = ledger_of(epoch);
	if (!ledger)
		return 0;
	if (may_take_row(cgroup, epoch, table, ledger->shared_used, rows_per_half))
		return 1;
	ledger->refused = 1;
	return 0;
}

// Of two CPUs that race to add a row one wins, and both then find it.
INLINE struct row *add_shared_row(__u32 epoch, const struct key *key, const struct row *row)
{
	struct ledger *ledger = ledger_of(epoch);
	if (ledger)
		__sync_fetch_and_add(&ledger->shared_used, 1);
	if (epoch & 1) {
		map_update_elem(&shared_odd, key, row, BPF_NOEXIST);
	} else {
		barrier();
		map_update_elem(&shared_even, key, row, BPF_NOEXIST);
	}
	return find_shared_row(epoch, key);
}

INLINE void count_overflow(__u32 epoch, __u64 bytes, __u64 packets)
{
	struct ledger *ledger = ledger_of(epoch);
	if (!ledger)
		return;
	__sync_fetch_and_add(&ledger->overflow_bytes, bytes);
	__sync_fetch_and_add(&ledger->overflow_packets, packets);
}
