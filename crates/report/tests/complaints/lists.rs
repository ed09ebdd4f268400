//! Tables and plain lines. The command's own tests have more of them.

use podwire_report::complaint::Kind;

use crate::{BOTH, END, HOST, US, check, check_with, read};

#[test]
fn columns_that_do_not_matter_are_no_error() {
    check(&[
        ("timestamp,ip,protocol,port,offset\n2026-12-12 11:06:49,192.0.2.11,udp,40112,-2", END),
        ("timestamp,ip,port,offset\n2026-12-12 12:06:49,192.0.2.11,40112,+0100", END),
        ("timestamp,ip,port,mapped_port\n2026-12-12 11:06:49,192.0.2.11,40112,50000", END),
        ("timestamp,ip,port,server,time\n2026-12-12 11:06:49,192.0.2.11,40112,exampled/1.0,7", END),
        ("timestamp,ip,port,external_ip\n2026-12-12 11:06:49,192.0.2.11,40112,203.0.113.5", END),
        ("timestamp,ip,port,a,b,c,source_port\n2026-12-12 11:06:49,192.0.2.11,40112,,,,5", END),
        ("timestamp,ip,port,sip,ipv4_address\n2026-12-12 11:06:49,192.0.2.11,40112,SIP/2.0,10.0.0.5", END),
        ("Dear all, these are the events:\n\ntime,ip\n2026-12-12 11:06:49,192.0.2.11\n\nRegards", HOST),
        ("Source IP,Dest Port\n192.0.2.11,22", "192.0.2.11 to 0.0.0.0:22"),
    ]);
}

#[test]
fn our_address_tells_the_columns_apart() {
    let row = "\n2026-12-12 11:06:49,198.51.100.7,22,192.0.2.11,40112";
    let table = |header: &str| format!("{header}{row}");
    for header in [
        "time,src,sport,dst,dport",
        "time,local,local_port,remote,remote_port",
        "Zeitpunkt,Ziel,Zielport,Quelle,Quellport",
    ] {
        check_with(&[US], &[(&table(header), BOTH)]);
    }
    check_with(
        &[],
        &[(&table("time,local,local_port,remote,remote_port"), "!none is known to have been ours")],
    );
    check_with(
        &[],
        &[(&table("Zeitpunkt,Ziel,Zielport,Quelle,Quellport"), "!none is known to have been ours")],
    );
    check(&[
        (&table("time,address,port,peer,peer_port"), "198.51.100.7:22 to 192.0.2.11:40112 at 11:06:49"),
        ("src,dst\n10.244.1.2,192.0.2.11", "10.244.1.2 to 192.0.2.11"),
        ("198.51.100.7 peer 192.0.2.11", "198.51.100.7 to 192.0.2.11"),
        ("id=4 addr=198.51.100.7:5 laddr=192.0.2.11:6379 fd=8", "198.51.100.7:5 to 192.0.2.11:6379"),
    ]);
}

#[test]
fn plain_lines_stay_strict() {
    check(&[
        ("192.0.2.11:40112 198.51.100.7:22 tcp 2026-12-12 11:06:49", BOTH),
        ("192.0.2.11 peer :22", "192.0.2.11 to 0.0.0.0:22"),
        ("192.0.2.11 soon", "!\"soon\" is not a time"),
        ("192.0.2.11 25 Dec 26 05:11:21", "!ADDR:PORT"),
        ("src=192.0.2.11 sport=4431 created=2026-01-06T09:14:03Z", "!\"created\" holds times"),
        ("192.0.2.300:80", "!is not an address"),
    ]);
    assert_eq!(read("192.0.2.11").unwrap().kind, Kind::List);
    assert_eq!(read("client_addr\n192.0.2.11").unwrap().kind, Kind::List);
    assert_eq!(read("ip\n192.0.2.11").unwrap().kind, Kind::Table);
}
