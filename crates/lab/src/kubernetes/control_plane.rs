//! etcd and the API server, on a host of their own.

use std::net::{Ipv4Addr, Ipv6Addr};
use std::ops::Deref;

use parking_lot::Mutex;
use serde_json::Value;

use super::credentials::write_new;
use super::{Authority, Certificate, SLOW, programs};
use crate::host::Namespaces;
use crate::wait::wait_longer_for;
use crate::{Host, Lab, Must, Output, Process, node};

const ADDRESSES: (Ipv4Addr, Ipv6Addr) =
    (Ipv4Addr::new(192, 0, 2, 2), Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 2));
const PORT: u16 = 6443;

#[must_use = "call start()"]
pub struct ControlPlaneBuilder<'lab> {
    pub(super) lab: &'lab Lab,
    flags: String,
}

/// A running API server. As a [`Host`] it is `cp`, which has its own `/run` and `/var/lib`, and no route to pods.
///
/// The paths that it returns hold on every host and in the test itself. Code in the test reaches the API server
/// from inside [`Host::in_netns`], as do the threads that it starts there, such as those of a tokio runtime.
pub struct ControlPlane {
    host: Host,
    files: String,
    authority: Authority,
    admin_kubeconfig: String,
    pub(super) signing_key: String,
    api_server_flags: String,
    api_server: Mutex<Option<Process>>,
    _etcd: Process,
    _anchor: Process,
}

impl<'lab> ControlPlaneBuilder<'lab> {
    /// Adds flags to the API server's. They are split at white space.
    pub fn api_server_flags(self, flags: &str) -> Self {
        Self { flags: format!("{} {flags}", self.flags), ..self }
    }

    /// No controller runs, so objects stay as the test writes them, and a pod needs no service account.
    #[track_caller]
    pub fn start(self) -> ControlPlane {
        let plane = self.api_server_flags("--disable-admission-plugins=ServiceAccount").launch();
        plane.wait_until_ready();
        plane
    }

    pub(crate) fn new(lab: &'lab Lab) -> Self {
        Self { lab, flags: String::new() }
    }

    /// Returns before the API server is ready.
    pub(super) fn launch(self) -> ControlPlane {
        let Self { lab, flags } = self;
        let cgroup = lab.cgroup.without_v1().child("cp").created();
        let setup = (include_str!("../shell/node.sh"), &["cp", lab.files(), "/sys/fs/cgroup"][..]);
        let (host, anchor) = Host::create("cp".into(), cgroup, Namespaces::Node, ADDRESSES, setup);
        node::plug_in(&host, lab.outside());
        let etcd = programs::spawn(
            &host,
            "etcd",
            "--data-dir=/var/lib/etcd --listen-peer-urls=http://127.0.0.1:2380
             --listen-client-urls=http://127.0.0.1:2379 --advertise-client-urls=http://127.0.0.1:2379
             --heartbeat-interval=20 --election-timeout=100",
        );

        let authority = Authority::new(lab);
        let (ipv4, ipv6) = (host.ipv4().to_string(), host.ipv6().to_string());
        let Certificate { cert, key } =
            authority.server(&[&ipv4, &ipv6, "10.96.0.1", "kubernetes.default.svc"]);
        let admin = authority.client("admin", &["system:masters"]);
        let signing_key = format!("{}/service-accounts.key", lab.files());
        host.run("openssl", &["ecparam", "-name", "prime256v1", "-genkey", "-noout", "-out", &signing_key]);
        let ca = authority.files().cert;
        let api_server_flags = format!(
            "--etcd-servers=http://127.0.0.1:2379 --advertise-address={ipv4} --secure-port={PORT}
             --service-cluster-ip-range=10.96.0.0/24,fd00:96::/112
             --tls-cert-file={cert} --tls-private-key-file={key} --client-ca-file={ca}
             --authorization-mode=Node,RBAC --allow-privileged
             --service-account-issuer=https://kubernetes.default.svc
             --service-account-key-file={signing_key} --service-account-signing-key-file={signing_key}
             --kubelet-certificate-authority={ca} --kubelet-preferred-address-types=InternalIP
             --kubelet-client-certificate={} --kubelet-client-key={} {flags}",
            admin.cert, admin.key
        );
        ControlPlane {
            api_server: Mutex::new(Some(programs::spawn(&host, "kube-apiserver", &api_server_flags))),
            admin_kubeconfig: authority.kubeconfig(&format!("https://{}", host.v4(PORT)), &admin.as_user()),
            files: lab.files().into(),
            host,
            authority,
            signing_key,
            api_server_flags,
            _etcd: etcd,
            _anchor: anchor,
        }
    }
}

impl ControlPlane {
    /// The API server's.
    pub fn url(&self) -> String {
        format!("https://{}", self.v4(PORT))
    }

    /// The path of a kubeconfig that may do anything.
    pub fn admin_kubeconfig(&self) -> &str {
        &self.admin_kubeconfig
    }

    /// The CA that signed the API server's certificate, and whose clients it trusts.
    pub fn authority(&self) -> &Authority {
        &self.authority
    }

    /// Runs kubectl as the administrator, and returns its standard output. Panics if it fails.
    #[track_caller]
    pub fn kubectl(&self, args: &[&str]) -> String {
        let Output { status, stdout, stderr } = self.try_kubectl(args);
        assert!(status.success(), "kubectl {} failed ({status}):\n{stderr}{stdout}", args.join(" "));
        stdout
    }

    /// The same, where it may fail. A `--kubeconfig` among `args` replaces the administrator's.
    #[track_caller]
    pub fn try_kubectl(&self, args: &[&str]) -> Output {
        self.as_admin("kubectl", args)
    }

    /// Runs `kubectl` or `helm` as the administrator. kubectl finds plugins in [`Lab::files`].
    #[track_caller]
    pub fn as_admin(&self, program: &str, args: &[&str]) -> Output {
        let mut process = self.spawn_as_admin(program, args);
        let what = format!("{program} {} to end", args.join(" "));
        wait_longer_for(SLOW, &what, || (!process.is_running()).then_some(()));
        process.finish()
    }

    /// The same, in the background.
    #[track_caller]
    pub fn spawn_as_admin(&self, program: &str, args: &[&str]) -> Process {
        let (path, kubectl) = (programs::path(program), programs::path("kubectl"));
        let kubectls = kubectl.parent().unwrap_or(&kubectl).display();
        let mut command = self.command(path);
        command.env("PATH", format!("{}:{kubectls}:/usr/sbin:/usr/bin:/sbin:/bin", self.files));
        command.env("HOME", "/run/admin").env("KUBECONFIG", &self.admin_kubeconfig).args(args);
        Process::spawn(&format!("{program} {}", args.join(" ")), &mut command)
    }

    /// Creates or updates the objects in some YAML or JSON.
    #[track_caller]
    pub fn apply(&self, manifests: &str) {
        // Validating in kubectl would download the whole OpenAPI schema.
        self.kubectl(&["apply", "--validate=false", "-f", &self.write_file("manifests", manifests)]);
    }

    /// `kubectl get`, as JSON.
    #[track_caller]
    pub fn get(&self, args: &[&str]) -> Value {
        serde_json::from_str(&self.kubectl(&[&["get", "-o", "json"], args].concat())).must("read an object")
    }

    /// Makes the API server hang: it takes connections and never answers.
    pub fn freeze_api_server(&self) {
        self.api_server.lock().as_mut().expect("the API server is stopped").freeze();
    }

    pub fn thaw_api_server(&self) {
        self.api_server.lock().as_mut().expect("the API server is stopped").thaw();
    }

    /// Kills it. etcd keeps its objects.
    pub fn stop_api_server(&self) {
        *self.api_server.lock() = None;
    }

    /// Kills it if it runs, starts it, and waits until it is ready.
    #[track_caller]
    pub fn restart_api_server(&self) {
        self.stop_api_server();
        *self.api_server.lock() = Some(programs::spawn(self, "kube-apiserver", &self.api_server_flags));
        self.wait_until_ready();
    }

    pub(super) fn write_file(&self, stem: &str, text: &str) -> String {
        write_new(&self.files, stem, text)
    }

    #[track_caller]
    pub(super) fn wait_until_ready(&self) {
        let address = self.v4(PORT);
        wait_longer_for(SLOW, "the API server to be ready", || {
            let is_running = self.api_server.lock().as_mut().is_some_and(Process::is_running);
            assert!(is_running, "the API server ended as it started");
            // Far cheaper than kubectl, which would take the processor from the server.
            self.in_netns(|| std::net::TcpStream::connect(address)).ok()?;
            let succeeds = |path| self.try_kubectl(&["get", "--raw", path]).status.success();
            (succeeds("/readyz") && succeeds("/api/v1/namespaces/default/services/kubernetes")).then_some(())
        });
    }
}

impl Deref for ControlPlane {
    type Target = Host;

    fn deref(&self) -> &Host {
        &self.host
    }
}
