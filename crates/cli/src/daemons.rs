//! The chart's daemons, and the runtime that they share.

use std::io::{IsTerminal, stderr};
use std::net::SocketAddr;
use std::path::PathBuf;

use aliquot_model::{Config, Uid};
use clap::Args;
use tokio::runtime::Builder;
use tokio::signal::unix::{SignalKind, signal};
use tracing_subscriber::EnvFilter;

use crate::host::Hardware;
use crate::rules::{Installed, Policies, Requests};

#[derive(Args)]
pub struct AgentArguments {
    /// The Node that this machine is
    #[arg(long, env = "NODE_NAME")]
    node_name: String,
    /// The UID of the agent's own pod. The node takes GPU pods only while that runs
    #[arg(long, env = "POD_UID", value_name = "UID")]
    pod_uid: Option<String>,
    /// The ConfigMap in the agent's namespace that holds the settings
    #[arg(long, default_value = "aliquot", value_name = "NAME")]
    settings: String,
    #[command(flatten)]
    hardware: Hardware,
    /// The container runtime's socket on the host [default: the usual places]
    #[arg(long, value_name = "FILE")]
    runtime_socket: Option<PathBuf>,
    /// Where to serve the metrics, the status and the probes, over HTTPS
    #[arg(long, default_value = "0.0.0.0:9394", value_name = "ADDRESS")]
    metrics_address: SocketAddr,
    /// Also give the metrics the names that HAMi's dashboards use
    #[arg(long)]
    hami_metrics: bool,
    /// A namespace whose pods may open every card unasked, so that doctor does not report them
    #[arg(long = "monitor-namespace", value_name = "NAME")]
    monitor_namespaces: Vec<String>,
    #[command(flatten)]
    installed: Installed,
    #[command(flatten)]
    requests: Requests,
}

#[derive(Args)]
pub struct PluginArguments {
    /// Where the host's /var/lib/kubelet/device-plugins and /var/lib/aliquot/plugin are mounted below
    #[arg(long, default_value = "/", value_name = "DIR")]
    host_root: PathBuf,
    /// Where to answer the kubelet's probes
    #[arg(long, default_value = "0.0.0.0:9396", value_name = "ADDRESS")]
    probe_address: SocketAddr,
}

#[derive(Args)]
#[command(args_override_self = true)]
pub struct SchedulerArguments {
    /// The name of the webhook's Service, Secret and MutatingWebhookConfiguration
    #[arg(long, default_value = "aliquot")]
    name: String,
    /// The namespace of that Service and Secret
    #[arg(long)]
    namespace: String,
    /// A kube-scheduler profile that calls this extender. GPU pods are routed to the first [default: aliquot]
    #[arg(long = "profile", value_name = "NAME")]
    profiles: Vec<String>,
    /// The RuntimeClass for NVIDIA pods that name none
    #[arg(long, value_name = "NAME")]
    nvidia_runtime_class: Option<String>,
    /// The extender's port. It listens on loopback only
    #[arg(long, default_value_t = 8780, value_name = "PORT")]
    extender_port: u16,
    /// Where the webhook listens
    #[arg(long, default_value = "0.0.0.0:8443", value_name = "ADDRESS")]
    webhook_address: SocketAddr,
    /// Where to serve the metrics, over HTTPS
    #[arg(long, default_value = "0.0.0.0:9395", value_name = "ADDRESS")]
    metrics_address: SocketAddr,
    /// The Lease of the kube-scheduler beside it, which says which replica leads [default: it always leads]
    #[arg(long, value_name = "NAME")]
    lease: Option<String>,
    /// Serve the webhook and nothing else, as a pod on the host's network must
    #[arg(long)]
    webhook_only: bool,
    /// Where to answer Volcano's extender protocol, over HTTP [default: nowhere]
    #[arg(long, value_name = "ADDRESS")]
    volcano_address: Option<SocketAddr>,
    #[command(flatten)]
    installed: Installed,
    #[command(flatten)]
    requests: Requests,
    #[command(flatten)]
    policies: Policies,
}

#[derive(Args)]
pub struct InspectorArguments {
    /// The name of the Helm release
    #[arg(long, default_value = "aliquot")]
    name: String,
    /// Its namespace
    #[arg(long)]
    namespace: String,
    /// Where to answer, over HTTPS
    #[arg(long, default_value = "0.0.0.0:9398", value_name = "ADDRESS")]
    address: SocketAddr,
    #[command(flatten)]
    installed: Installed,
}

pub fn inspector(
    InspectorArguments { name, namespace, address, installed }: InspectorArguments,
) -> anyhow::Result<()> {
    let rules = aliquot_cluster::rules::Rules::new(installed.into())?;
    let options = aliquot_inspect::inspector::Options { name, namespace, rules, address };
    let mut builder = Builder::new_multi_thread();
    // One works out an answer, while the other follows the watches.
    builder.worker_threads(2);
    block_on(builder, async {
        tokio::select! {
            outcome = aliquot_inspect::inspector::run(options) => outcome,
            () = stop_signal()? => Ok(()),
        }
    })
}

pub fn agent(flags: AgentArguments) -> anyhow::Result<()> {
    let mut config = Config::from(flags.installed);
    config.driver_root = flags.hardware.nvidia_driver_root.or(config.driver_root);
    config.runtime_socket = flags.runtime_socket.or(config.runtime_socket);
    config.hami_metrics |= flags.hami_metrics;
    config.monitor_namespaces.extend(flags.monitor_namespaces);
    let (host, pod) =
        (crate::host::host(&flags.hardware.host_root)?, flags.pod_uid.map(|uid| Uid(uid.into())));
    let options = aliquot_agent::Options {
        node_name: flags.node_name,
        kubelet_root: aliquot_agent::kubelet::root::find(&host, pod.as_ref()),
        pod,
        settings_name: flags.settings,
        rules: flags.requests.over(config),
        host,
        metrics_address: flags.metrics_address,
    };
    on_one_thread(async {
        // It has nothing to save, so a signal ends it at once.
        tokio::select! {
            outcome = aliquot_agent::run(options) => outcome,
            () = stop_signal()? => Ok(()),
        }
    })
}

pub fn plugin(PluginArguments { host_root, probe_address }: PluginArguments) -> anyhow::Result<()> {
    // On one thread, so that no connection is served any further once it has returned.
    on_one_thread(async {
        aliquot_agent::kubelet::device_plugin::run(
            crate::host::host(&host_root)?,
            probe_address,
            stop_signal()?,
        )
        .await
    })
}

pub fn scheduler(flags: SchedulerArguments) -> anyhow::Result<()> {
    let mut config = flags.policies.over(flags.installed.into());
    config.profiles = Some(flags.profiles).filter(|it| !it.is_empty()).unwrap_or(config.profiles);
    config.runtime_class_name = flags.nvidia_runtime_class.or(config.runtime_class_name);
    config.volcano_address = flags.volcano_address.or(config.volcano_address);
    let options = aliquot_scheduler::Options {
        name: flags.name,
        namespace: flags.namespace,
        rules: flags.requests.over(config),
        extender_port: flags.extender_port,
        webhook_address: flags.webhook_address,
        metrics_address: flags.metrics_address,
        lease: flags.lease,
        webhook_only: flags.webhook_only,
    };
    block_on(Builder::new_multi_thread(), async {
        aliquot_scheduler::run(options, stop_signal()?).await
    })
}

fn stop_signal() -> anyhow::Result<impl Future<Output = ()>> {
    let mut terminate = signal(SignalKind::terminate())?;
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = tokio::signal::ctrl_c() => {}
        }
    })
}

pub fn on_one_thread(work: impl Future<Output = anyhow::Result<()>>) -> anyhow::Result<()> {
    block_on(Builder::new_current_thread(), work)
}

fn block_on(
    mut builder: Builder,
    work: impl Future<Output = anyhow::Result<()>>,
) -> anyhow::Result<()> {
    // The client would warn at each probe of kube-scheduler, whose certificate is self-signed.
    let usual = |_| EnvFilter::new("info,kube_client::client::tls=error");
    let filter = EnvFilter::try_from_default_env().unwrap_or_else(usual);
    tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_writer(stderr)
        .with_ansi(stderr().is_terminal())
        .init();
    let runtime = builder.enable_all().build()?;
    let outcome = runtime.block_on(work);
    // A call into a hung driver must not keep the process alive.
    runtime.shutdown_background();
    outcome
}
