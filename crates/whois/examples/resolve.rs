// resolve CRI-SOCKET tcp|udp OURS THEIRS [CONNTRACK-FILE]

use std::time::Duration;

use podwire_whois::{Config, ErrorKind, Protocol, Resolver};

const DEADLINE: Duration = Duration::from_secs(3);

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    println!("{}", describe(&arguments).await?);
    Ok(())
}

async fn describe(arguments: &[String]) -> Result<String, Box<dyn std::error::Error>> {
    let [cri, protocol, ours, theirs, file @ ..] = arguments else {
        return Err("usage: resolve CRI-SOCKET tcp|udp OURS THEIRS [CONNTRACK-FILE]".into());
    };
    let protocol = match protocol.as_str() {
        "tcp" => Protocol::Tcp,
        "udp" => Protocol::Udp,
        _ => return Err("the protocol is tcp or udp".into()),
    };
    let mut config = Config::new(cri);
    if let Some(file) = file.first() {
        config = config.conntrack_file(file);
    }

    // A program keeps one resolver, and shares it between its tasks.
    let resolver = Resolver::open(config, DEADLINE).await?;
    match resolver.resolve(protocol, ours.parse()?, theirs.parse()?, DEADLINE).await {
        Ok(pod) => Ok(format!("{}/{} from {}", pod.namespace, pod.name, pod.address)),
        Err(error) if error.kind() == ErrorKind::NoConnection => Ok("no such connection".to_owned()),
        Err(error) if error.kind() == ErrorKind::NoPod => Ok("not a pod's".to_owned()),
        Err(error) => Err(error.into()),
    }
}
