//! Real servers that ask who their clients are. They run on a second node, beyond the first one's NAT.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpStream};

use podwire_lab::{Lab, Servers, patience, wait_until};

use crate::asker::ident;
use crate::{agent, connect, greeter};

/// ngIRCd 26 asks ident only if it also asks DNS.
const NGIRCD: &str = "
[Global]
Name = irc.lab.invalid
Info = lab
Listen = ::,0.0.0.0
MotdPhrase = lab
[Options]
DNS = yes
Ident = yes
PAM = no
";

/// Signs on to the server that it is given, and prints the `nick!user@host` that it is welcomed as.
pub(crate) fn irc_user(arguments: &[String]) {
    let mut stream = TcpStream::connect(arguments[0].parse::<SocketAddr>().unwrap()).unwrap();
    stream.set_read_timeout(Some(patience())).unwrap();
    write!(stream, "NICK {}\r\nUSER claimed 0 * :Anyone\r\n", arguments[1]).unwrap();
    let welcome = BufReader::new(stream).lines().map(Result::unwrap).find(|line| line.contains(" 001 "));
    println!("{}", welcome.unwrap().rsplit(' ').next().unwrap());
}

#[test]
fn ngircd_shows_a_pods_token_without_a_tilde() {
    let (Some(lab), Some(servers)) = (Lab::start_with_containerd(), Servers::find()) else { return };
    let (node, far, _server) = (lab.node().with_containerd().start(), lab.node().start(), greeter(&lab));
    fs::write(far.path("/run/ngircd.conf"), NGIRCD).unwrap();
    // With no name server, its look-ups fail at once, and on its own loopback.
    far.sh("[ ! -e /etc/resolv.conf ] || mount -n --bind /dev/null /etc/resolv.conf");
    let _ngircd = servers.spawn(&far, "ngircd", &["--nodaemon", "--config", "/run/ngircd.conf"]);
    wait_until("ngIRCd to listen", || far.run("ss", &["-Hltn"]).matches(":6667").count() == 2);
    let pod = node.pod("shop", "bot").start();
    let sign_on = |to: SocketAddr, nick| pod.helper("irc", "irc_user", &[&to.to_string(), nick]).hear();
    assert_eq!(sign_on(far.v4(6667), "before"), format!("before!~claimed@{}", node.ipv4()));

    let (_agent, client) = (agent(&node, &[]), pod.traffic("client"));
    let token = ident(&lab, connect(&lab, &client)).replace("USERID:OTHER:", "");
    assert_eq!(sign_on(far.v4(6667), "four"), format!("four!{token}@{}", node.ipv4()));
    assert_eq!(sign_on(far.v6(6667), "six").replace(['[', ']'], ""), format!("six!{token}@{}", node.ipv6()));
}

#[test]
fn postgresql_lets_one_pod_in_and_refuses_another() {
    let (Some(lab), Some(servers)) = (Lab::start_with_containerd(), Servers::find()) else { return };
    let (node, far) = (lab.node().with_containerd().start(), lab.node().start());
    // A PostgreSQL that the machine has must not make up for something that was not unpacked.
    far.sh("for folder in /usr/lib/postgresql /usr/share/postgresql; do
                [ ! -d $folder ] || mount -n -t tmpfs tmpfs $folder
            done
            install -d -o 65534 /run/db");
    // The default kind of shared memory would leave files in the machine's /dev/shm.
    far.sh("mount -n -t tmpfs tmpfs /dev/shm");
    let setup = ["--pgdata=/run/db", "--username=shop", "--auth=reject", "--no-locale", "--no-sync"];
    let made = servers.spawn_unprivileged(&far, "initdb", &setup).finish();
    assert!(made.status.success(), "{made:?}");
    fs::write(far.path("/run/db/pg_hba.conf"), "host all all all ident\n").unwrap();
    let mut postgres = servers.spawn_unprivileged(&far, "postgres", &["-D", "/run/db", "-h", "*", "-k", ""]);
    postgres.wait_for_output("ready to accept connections");

    let _agent = agent(&node, &["--ident-reply", "{namespace}"]);
    let (ours, other) = (node.pod("shop", "cart").start(), node.pod("bank", "cart").start());
    for address in [far.ipv4().to_string(), far.ipv6().to_string()] {
        let login = ["-XwAt", "-h", &address, "-U", "shop", "-d", "postgres", "-c", "select current_user"];
        let admitted = servers.spawn(&ours, "psql", &login).finish();
        assert_eq!(admitted.stdout, "shop\n", "{admitted:?}");
        let refused = servers.spawn(&other, "psql", &login).finish();
        assert!(refused.stderr.contains("Ident authentication failed"), "{refused:?}");
    }
    postgres.wait_for_output("authenticated user name (bank) do not match");
}
