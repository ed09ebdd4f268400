//! Callers who are turned away, route by route.

use std::pin::Pin;
use std::sync::Arc;

use http::request::Parts;
use podwire_api::serving::{Response, Site, json};
use podwire_api::{Client, Credentials};
use podwire_hub::Standalone;
use podwire_tls::Pem;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

use crate::pki::Pki;
use crate::rig::{Hub, Rig, comes_true};

const LINK: &str = "/v1/link?node=n1";
const QUERIES: [&str; 6] = [
    "/v1/status",
    "/v1/token?token=abcdefghij",
    "/v1/flows",
    "/v1/follow",
    "/v1/whois?address=192.0.2.11",
    "/v1/coverage",
];

/// A page that answers whoever gets as far as it.
#[derive(Debug)]
pub(crate) struct Blank;

impl Site for Blank {
    fn page(&self) -> Response {
        json(&"page")
    }

    fn answer<'a>(&'a self, _: &'a Parts, _: Client) -> Pin<Box<dyn Future<Output = Response> + Send + 'a>> {
        Box::pin(async { json(&"answer") })
    }
}

pub(crate) async fn status(hub: &Hub, credentials: &Credentials, path: &str) -> u16 {
    let pem = |path: &Option<std::path::PathBuf>| path.as_ref().map(|path| Pem::read(path).unwrap());
    let own = pem(&credentials.cert).zip(pem(&credentials.key));
    let connector =
        TlsConnector::from(podwire_tls::client_config(&pem(&credentials.ca).unwrap(), own.as_ref()).unwrap());
    let socket = TcpStream::connect(hub.address).await.unwrap();
    let mut stream = BufReader::new(connector.connect(hub.address.ip().into(), socket).await.unwrap());
    let token = credentials.token_file.as_ref().map(|file| std::fs::read_to_string(file).unwrap());
    let token = token.map(|token| format!("authorization: Bearer {token}\r\n")).unwrap_or_default();
    let upgrade = if path == LINK { "connection: upgrade\r\nupgrade: podwire-link/1\r\n" } else { "" };
    let head = format!("GET {path} HTTP/1.1\r\n{token}{upgrade}\r\n");
    // The hub may answer and close before it has read all of a head that is too long.
    let sent = stream.write_all(head.as_bytes()).await.and(stream.flush().await);
    let mut line = String::new();
    let read = stream.read_line(&mut line).await;
    assert!(line.ends_with('\n'), "no status line: {sent:?}, {read:?}");
    line[9..12].parse().unwrap()
}

#[tokio::test]
async fn every_route_refuses_no_token_a_dead_one_and_the_wrong_ones() {
    let Rig { pki, hub, cluster, .. } = &Rig::start([]).await;
    cluster.revoked.lock().extend(["admin+old".to_owned(), "system:node:n1+old".to_owned()]);
    let strangers = [pki.anonymous(), pki.token("admin+old"), pki.token("system:node:n1+old")];
    for path in QUERIES.into_iter().chain([LINK, "/ui/session"]) {
        for stranger in &strangers {
            assert_eq!(status(hub, stranger, path).await, 401, "{path}");
        }
    }
    for path in QUERIES {
        assert_eq!(status(hub, &pki.token("system:node:n1"), path).await, 403, "{path}");
        assert_eq!(status(hub, &pki.token("admin"), path).await, 200, "{path}");
    }
    for (user, path, expected) in [
        ("shop", "/v1/flows?namespace=bank", 403),
        ("shop", "/v1/follow?namespace=bank", 403),
        ("shop", "/v1/follow?namespace=shop", 200),
        ("shop", "/ui/session", 200),
        ("shop", LINK, 403),
        ("system:node:n2", LINK, 403),
        ("system:node:n1", LINK, 101),
    ] {
        assert_eq!(status(hub, &pki.token(user), path).await, expected, "{user} at {path}");
    }
}

#[tokio::test]
async fn a_certificate_that_has_expired_or_is_another_authoritys_opens_no_route() {
    let pki = Pki::new();
    let hub = Hub::start(&pki, Arc::new(Standalone::new(&pki.path("ca.crt"), vec![]).unwrap()));
    let other = Pki::new();
    for (name, path, granted) in
        [("system:node:n1", LINK, 101), ("ada", QUERIES[0], 200), ("bob", "/ui/session", 200)]
    {
        assert_eq!(status(&hub, &pki.certificate(name), path).await, granted);
        let foreign = Credentials { ca: pki.anonymous().ca, ..other.certificate(name) };
        assert_eq!(status(&hub, &foreign, path).await, 401);
    }
    let expiring = ["system:node:n1", "ada"].map(|name| pki.expiring_certificate(name));
    for (credentials, path) in
        [(&expiring[0], LINK), (&expiring[1], QUERIES[0]), (&expiring[1], "/ui/session")]
    {
        assert!(comes_true(async || status(&hub, credentials, path).await == 401).await, "{path}");
    }
    let refusal = hub.client(&expiring[1]).cluster_status().await.unwrap_err().to_string();
    assert!(refusal.contains("has expired"), "{refusal}");
}
