//! The webhook's certificate, made and renewed here, and kept in the chart's Secret.
//!
//! It is self-signed, and the API server is told to trust it together with the one before it.
//! So a renewal refuses no pod, whichever of the two a connection meets.

use std::time::Duration;

use anyhow::Context;
use axum_server::tls_rustls::RustlsConfig;
use futures::{StreamExt, stream};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::ByteString;
use k8s_openapi::api::admissionregistration::v1::MutatingWebhookConfiguration;
use k8s_openapi::api::core::v1::Secret;
use kube::Api;
use kube::api::PostParams;
use kube::runtime::{WatchStreamExt, watcher};
use tokio::time::{sleep, timeout};

use crate::context::Scheduler;

const LIFE: SignedDuration = SignedDuration::from_hours(365 * 24);
const RENEW_AFTER: SignedDuration = SignedDuration::from_hours(240 * 24);
/// The API server's clock may be behind ours.
const BACKDATING: SignedDuration = SignedDuration::from_hours(24);

/// Time for every API server to learn of a new certificate before it meets it.
const TRUST_DELAY: Duration = Duration::from_secs(5);
const CHECK_PERIOD: Duration = Duration::from_secs(3600);
const RETRY_PERIOD: Duration = Duration::from_secs(2);

struct Identity {
    certificate: Vec<u8>,
    key: Vec<u8>,
    /// This certificate and the one before it.
    bundle: Vec<u8>,
    renew_after: Timestamp,
}

impl Identity {
    fn issue(host: &str, previous: Option<&Self>, now: Timestamp) -> anyhow::Result<Self> {
        let epoch = rcgen::date_time_ymd(1970, 1, 1);
        let since_epoch = |time: Timestamp| time.as_duration().unsigned_abs();
        let mut parameters = rcgen::CertificateParams::new([host.to_owned()])?;
        parameters.not_before = epoch + since_epoch(now - BACKDATING);
        parameters.not_after = epoch + since_epoch(now + LIFE);
        parameters.distinguished_name.push(rcgen::DnType::CommonName, format!("aliquot {now}"));
        parameters.extended_key_usages = vec![rcgen::ExtendedKeyUsagePurpose::ServerAuth];
        let key = rcgen::KeyPair::generate()?;
        let certificate = parameters.self_signed(&key)?.pem().into_bytes();
        let bundle = [&certificate[..], previous.map_or(&[], |it| &it.certificate)].concat();
        let key = key.serialize_pem().into_bytes();
        Ok(Self { certificate, key, bundle, renew_after: now + RENEW_AFTER })
    }

    fn load(secret: &Secret) -> Option<Self> {
        let field = |key: &str| Some(secret.data.as_ref()?.get(key)?.0.clone());
        Some(Self {
            certificate: field("tls.crt")?,
            key: field("tls.key")?,
            bundle: field("ca.crt")?,
            renew_after: str::from_utf8(&field("renew-after")?).ok()?.parse().ok()?,
        })
    }

    fn store(&self, secret: &mut Secret) {
        let fields = [
            ("tls.crt", self.certificate.clone()),
            ("tls.key", self.key.clone()),
            ("ca.crt", self.bundle.clone()),
            ("renew-after", self.renew_after.to_string().into_bytes()),
        ];
        secret.data = Some(fields.map(|(key, value)| (key.to_owned(), ByteString(value))).into());
    }

    async fn tls(&self) -> std::io::Result<RustlsConfig> {
        RustlsConfig::from_pem(self.certificate.clone(), self.key.clone()).await
    }
}

fn secrets(scheduler: &Scheduler) -> Api<Secret> {
    Api::namespaced(scheduler.client.clone(), &scheduler.options.namespace)
}

fn webhooks(scheduler: &Scheduler) -> Api<MutatingWebhookConfiguration> {
    Api::all(scheduler.client.clone())
}

/// Waits until there is a certificate that the API server has been told to trust.
pub async fn establish(scheduler: &Scheduler) -> anyhow::Result<RustlsConfig> {
    Ok(reconciled(scheduler).await.tls().await?)
}

/// Renews the certificate when it is due, and mends the Secret and the webhook when they change.
pub async fn maintain(scheduler: &Scheduler, tls: &RustlsConfig) -> anyhow::Result<()> {
    let ours =
        || watcher::Config::default().fields(&format!("metadata.name={}", scheduler.options.name));
    let secret_changes =
        watcher(secrets(scheduler), ours()).backoff(aliquot_daemon::backoff()).map(drop);
    let webhook_changes =
        watcher(webhooks(scheduler), ours()).backoff(aliquot_daemon::backoff()).map(drop);
    let mut changes =
        std::pin::pin!(stream::select(secret_changes, webhook_changes).ready_chunks(64));
    let mut served = Vec::new();
    loop {
        let identity = reconciled(scheduler).await;
        if identity.certificate != served {
            sleep(TRUST_DELAY).await;
            tls.reload_from_config(identity.tls().await?.get_inner());
            served = identity.certificate;
        }
        // A change and the passing of time call for the same check.
        let _ = timeout(CHECK_PERIOD, changes.next()).await;
    }
}

async fn reconciled(scheduler: &Scheduler) -> Identity {
    loop {
        match reconcile(scheduler).await {
            Ok(identity) => return identity,
            Err(error) => tracing::warn!("{error:#}; trying again"),
        }
        sleep(RETRY_PERIOD).await;
    }
}

/// Both writes carry a resource version, so two replicas cannot each install their own.
async fn reconcile(scheduler: &Scheduler) -> anyhow::Result<Identity> {
    let crate::context::Options { name, namespace, .. } = &scheduler.options;
    let (post, now) = (PostParams::default(), Timestamp::now());
    let mut secret = secrets(scheduler).get(name).await.context("reading the chart's Secret")?;
    let stored = match Identity::load(&secret) {
        Some(identity) if identity.tls().await.is_ok() => Some(identity),
        _ => None,
    };
    let identity = match stored {
        Some(identity) if now < identity.renew_after => identity,
        previous => {
            let identity =
                Identity::issue(&format!("{name}.{namespace}.svc"), previous.as_ref(), now)?;
            identity.store(&mut secret);
            secrets(scheduler)
                .replace(name, &post, &secret)
                .await
                .context("storing a certificate")?;
            tracing::info!(renew_after = %identity.renew_after, "made a webhook certificate");
            identity
        }
    };

    let stored = webhooks(scheduler).get(name).await.context("reading the chart's webhooks")?;
    let hooks = stored.webhooks.iter().flatten();
    let bundle = ByteString(identity.bundle.clone());
    if hooks.clone().any(|hook| hook.client_config.ca_bundle.as_ref() != Some(&bundle)) {
        let trusting = hooks.map(
            |hook| serde_json::json!({"name": hook.name, "clientConfig": {"caBundle": bundle}}),
        );
        let patch = kube::api::Patch::Strategic(serde_json::json!({
            "metadata": {"resourceVersion": stored.metadata.resource_version},
            "webhooks": trusting.collect::<Vec<_>>(),
        }));
        let patched = webhooks(scheduler).patch(name, &Default::default(), &patch).await;
        patched.context("telling the API server to trust the webhook")?;
    }
    Ok(identity)
}
