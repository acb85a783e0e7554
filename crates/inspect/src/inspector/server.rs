//! `aliquot inspector`

use std::net::SocketAddr;
use std::sync::Arc;

use aliquot_cluster::names::TOKEN_HEADER;
use aliquot_cluster::rules::Rules;
use anyhow::{Context, ensure};
use axum::extract::{Query, State};
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use k8s_openapi::api::authentication::v1::{TokenReview, TokenReviewSpec};
use kube::Api;
use kube::api::PostParams;
use serde::Deserialize;

use super::protocol::{Call, PASS_SECONDS, Question, account, audience};
use crate::live::{Mirror, Observer};

pub struct Options {
    /// The Helm release's.
    pub name: String,
    pub namespace: String,
    pub rules: Rules,
    pub address: SocketAddr,
}

struct Inspector {
    observer: Observer,
    /// The user that a pass is of.
    account: String,
}

#[derive(Deserialize)]
struct Parameters {
    q: String,
}

/// Runs until it fails.
pub async fn run(Options { name, namespace, rules, address }: Options) -> anyhow::Result<()> {
    let observer = Observer::new(Mirror::start(aliquot_daemon::connect().await?).await?, rules);
    let account = format!("system:serviceaccount:{namespace}:{}", account(&name));
    let inspector = Arc::new(Inspector { observer, account });
    let routes = Router::new().route("/readyz", get(async || "ok")).route("/answer", get(answer));
    tokio::select! {
        ended = tokio::spawn(aliquot_daemon::serve_https(address, routes.with_state(inspector.clone()))) => ended?,
        () = inspector.observer.keep_up() => Ok(()),
    }
}

/// A mistake of the asker's, such as a pod that does not exist, is an answer too.
async fn answer(
    State(inspector): State<Arc<Inspector>>,
    Query(Parameters { q }): Query<Parameters>,
    headers: HeaderMap,
) -> Result<Response, (StatusCode, String)> {
    let Call { tenant, question } =
        serde_json::from_str(&q).map_err(|it| (StatusCode::BAD_REQUEST, it.to_string()))?;
    let (tenant, observer) = (tenant.as_deref(), &inspector.observer);
    inspector
        .admit(&headers, tenant)
        .await
        .map_err(|it| (StatusCode::FORBIDDEN, format!("Forbidden: {it:#}")))?;
    let text = |error: anyhow::Error| format!("{error:#}");
    Ok(match question {
        Question::Fleet(query) => {
            Json(observer.fleet(&query, tenant).await.map_err(text)).into_response()
        }
        Question::Explain { namespace, name } => {
            Json(observer.explain(&namespace, &name, tenant).await.map_err(text)).into_response()
        }
    })
}

impl Inspector {
    async fn admit(&self, headers: &HeaderMap, tenant: Option<&str>) -> anyhow::Result<()> {
        let token =
            headers.get(TOKEN_HEADER).and_then(|it| it.to_str().ok()).context("it has no pass")?;
        // The policy forbids a longer one, but takes a moment to hold after an install.
        ensure!(life(token).is_some_and(|it| it <= PASS_SECONDS), "that is no pass");
        let audiences = Some(vec![audience(tenant)]);
        let spec = TokenReviewSpec { token: Some(token.to_owned()), audiences: audiences.clone() };
        let (reviews, review) = (
            Api::all(self.observer.mirror.client.clone()),
            TokenReview { spec, ..TokenReview::default() },
        );
        let status =
            reviews.create(&PostParams::default(), &review).await?.status.unwrap_or_default();
        let is_ours = status.user.and_then(|it| it.username).is_some_and(|it| it == self.account);
        ensure!(
            status.authenticated == Some(true) && status.audiences == audiences && is_ours,
            "the pass is not good for that"
        );
        Ok(())
    }
}

/// In seconds.
fn life(token: &str) -> Option<i64> {
    let claims = BASE64_URL_SAFE_NO_PAD.decode(token.split('.').nth(1)?).ok()?;
    let claims: serde_json::Value = serde_json::from_slice(&claims).ok()?;
    claims["exp"].as_i64()?.checked_sub(claims["iat"].as_i64()?)
}
