//! Lets a call through only if the API server knows its token, and allows its owner that path.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use aliquot_cluster::names::TOKEN_HEADER;
use axum::Router;
use axum::extract::{Request, State};
use axum::http::header::AUTHORIZATION;
use axum::http::{HeaderMap, StatusCode};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::Response;
use base64::prelude::{BASE64_STANDARD, Engine};
use k8s_openapi::api::authentication::v1::{TokenReview, TokenReviewSpec};
use k8s_openapi::api::authorization::v1::{
    NonResourceAttributes, SubjectAccessReview, SubjectAccessReviewSpec,
};
use kube::api::PostParams;
use kube::{Api, Client};
use tokio::sync::Mutex;
use tokio::time::timeout;

/// How long a caller is let in with no second question.
const TRUSTED_FOR: Duration = Duration::from_secs(60);
/// The same while the API server does not answer, so that the metrics outlast an outage.
const TRUSTED_IN_OUTAGE: Duration = Duration::from_secs(3600);
const API_PATIENCE: Duration = Duration::from_secs(3);

#[derive(Clone, PartialEq, Eq, Hash)]
struct Call {
    token: String,
    verb: String,
    path: String,
}

struct Guard {
    client: Client,
    /// When each was last allowed. A refusal is not kept, so no stranger can make this grow.
    allowed: Mutex<HashMap<Call, Instant>>,
}

type Refusal = (StatusCode, String);

pub fn guarded<S: Clone + Send + Sync + 'static>(routes: Router<S>, client: &Client) -> Router<S> {
    let guard = Guard { client: client.clone(), allowed: Mutex::default() };
    routes.route_layer(from_fn_with_state(Arc::new(guard), check))
}

/// Volcano can set no header, but sends the password of its extender's URL.
fn token(headers: &HeaderMap) -> Option<String> {
    if let Some(own) = headers.get(TOKEN_HEADER) {
        return Some(own.to_str().ok()?.to_owned());
    }
    let (scheme, value) = headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    if scheme.eq_ignore_ascii_case("basic") {
        let pair = String::from_utf8(BASE64_STANDARD.decode(value).ok()?).ok()?;
        return Some(pair.split_once(':')?.1.to_owned());
    }
    scheme.eq_ignore_ascii_case("bearer").then(|| value.trim().to_owned())
}

fn unknown() -> Refusal {
    (StatusCode::UNAUTHORIZED, "Unauthorized: send the token of a service account\n".to_owned())
}

async fn check(
    State(guard): State<Arc<Guard>>,
    request: Request,
    next: Next,
) -> Result<Response, Refusal> {
    let token = token(request.headers()).filter(|it| !it.is_empty()).ok_or_else(unknown)?;
    let (verb, path) = (request.method().as_str().to_lowercase(), request.uri().path().to_owned());
    guard.admit(Call { token, verb, path }).await?;
    Ok(next.run(request).await)
}

impl Guard {
    async fn admit(&self, call: Call) -> Result<(), Refusal> {
        let age = self.allowed.lock().await.get(&call).map(Instant::elapsed);
        if age.is_some_and(|age| age < TRUSTED_FOR) {
            return Ok(());
        }
        let answer = timeout(API_PATIENCE, self.ask(&call)).await;
        let mut allowed = self.allowed.lock().await;
        allowed.retain(|_, since| since.elapsed() < TRUSTED_IN_OUTAGE);
        match answer {
            Ok(Ok(verdict)) => {
                allowed.remove(&call);
                verdict.map(|()| _ = allowed.insert(call, Instant::now()))
            }
            _ if allowed.contains_key(&call) => Ok(()),
            _ => Err((
                StatusCode::SERVICE_UNAVAILABLE,
                "the API server does not say whether the token is good\n".to_owned(),
            )),
        }
    }

    async fn ask(&self, Call { token, verb, path }: &Call) -> kube::Result<Result<(), Refusal>> {
        let (spec, post) = (
            TokenReviewSpec { token: Some(token.clone()), audiences: None },
            PostParams::default(),
        );
        let review = TokenReview { spec, ..TokenReview::default() };
        let known = Api::all(self.client.clone()).create(&post, &review).await?.status;
        let Some(user) = known.filter(|it| it.authenticated == Some(true)).and_then(|it| it.user)
        else {
            return Ok(Err(unknown()));
        };
        let name = user.username.clone().unwrap_or_default();
        let spec = SubjectAccessReviewSpec {
            user: user.username,
            uid: user.uid,
            groups: user.groups,
            extra: user.extra,
            non_resource_attributes: Some(NonResourceAttributes {
                path: Some(path.clone()),
                verb: Some(verb.clone()),
            }),
            resource_attributes: None,
        };
        let review = SubjectAccessReview { spec, ..SubjectAccessReview::default() };
        let verdict = Api::all(self.client.clone()).create(&post, &review).await?.status;
        let forbidden = format!(
            "Forbidden: {name} needs a ClusterRole with the verb {verb} on the nonResourceURL {path}\n"
        );
        Ok(verdict.filter(|it| it.allowed).map(drop).ok_or((StatusCode::FORBIDDEN, forbidden)))
    }
}
