use std::fs;

use podwire_api::{Client, Credentials};

use crate::rig::Rig;

fn kubeconfig(user: &str) -> String {
    format!(
        "current-context: b\n\
         contexts:\n- {{name: a, context: {{cluster: c, user: other}}}}\n- {{name: b, context: {{cluster: c, user: me}}}}\n\
         clusters:\n- name: c\n  cluster:\n    certificate-authority: ca.crt\n\
         users:\n- {{name: other, user: {{token: nobody}}}}\n- name: me\n  user:\n    {user}\n"
    )
}

#[tokio::test]
async fn a_kubeconfig_gives_its_current_user_however_it_was_saved() {
    let rig = Rig::start([]).await;
    rig.pki.write("proof", "\u{feff}admin\r\n");
    rig.pki.write("reply", r#"{"status": {"token": "admin"}}"#);
    let plugin =
        format!("exec: {{apiVersion: v1, command: cat, args: [{:?}], env: null}}", rig.pki.path("reply"));
    let windows = format!("\u{feff}{}", kubeconfig("token: admin").replace('\n', "\r\n"));
    let utf16 = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for file in
        [kubeconfig("tokenFile: proof").into_bytes(), kubeconfig(&plugin).into(), windows.into(), utf16]
    {
        let credentials =
            Credentials { kubeconfig: Some(rig.pki.write("config", file)), ..Credentials::default() };
        rig.hub.client(&credentials).cluster_status().await.unwrap();
    }
}

#[tokio::test]
async fn an_unusable_file_is_named_and_never_quoted() {
    let rig = Rig::start([]).await;
    let (pki, good) = (&rig.pki, rig.pki.certificate("ada"));
    let cut = fs::read(pki.path("ca.crt")).unwrap()[..200].to_vec();
    let cases = [
        (
            Credentials { ca: Some(pki.write("cut", cut)), ..good.clone() },
            "cut: it holds no whole certificate",
        ),
        (Credentials { key: Some(pki.path("hub.key")), ..good.clone() }, "hub.key: it is not the key of"),
        (Credentials { token_file: Some(pki.write("two", "secret words")), ..good }, "two holds no token"),
        (
            Credentials { kubeconfig: Some(pki.write("bad", "token: [secret")), ..pki.anonymous() },
            "bad: it is not YAML",
        ),
    ];
    for (credentials, expected) in cases {
        let error = Client::of_hub(rig.hub.url(), &credentials).unwrap_err().to_string();
        assert!(error.contains(expected) && !error.contains("secret"), "{error}");
    }
}
