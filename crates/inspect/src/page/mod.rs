//! The fleet page. It only reads, and listens on loopback.

mod render;
mod teams;

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use anyhow::Context;
use axum::Router;
use axum::extract::{Query, State};
use axum::http::header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, REFERRER_POLICY};
use axum::middleware::map_response;
use axum::response::{Html, Response};
use axum::routing::get;
use render::Search;
use tokio::net::TcpListener;
use tokio::sync::watch;

use crate::fleet::Fleet;

/// Should a name ever get into the page unescaped, it still cannot run or load anything.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; \
                      img-src data:; form-action 'self'; frame-ancestors 'none'; base-uri 'none'";

type Latest = watch::Receiver<Arc<Fleet>>;

/// Returns the page's address, and what serves it.
pub async fn listen(
    port: u16,
    latest: Latest,
) -> anyhow::Result<(String, impl Future<Output = std::io::Result<()>>)> {
    let listener = TcpListener::bind(SocketAddr::from((Ipv4Addr::LOCALHOST, port))).await;
    let listener =
        listener.with_context(|| format!("listening on port {port}; pick another with --port"))?;
    // Other users of the machine, and sites that the browser visits, can reach loopback too.
    let root = format!("/{}/", uuid::Uuid::new_v4().simple());
    let draw = |draw: fn(&Fleet, &Search) -> maud::Markup| {
        get(async move |latest: State<Latest>, search: Query<Search>| {
            let fleet = latest.borrow().clone();
            Html(draw(&fleet, &search).into_string())
        })
    };
    let file =
        |kind: &'static str, text: &'static str| get(async move || ([(CONTENT_TYPE, kind)], text));
    let guard = async |response: Response| {
        (
            [
                (CONTENT_SECURITY_POLICY, POLICY),
                (REFERRER_POLICY, "no-referrer"),
                (CACHE_CONTROL, "no-store"),
            ],
            response,
        )
    };
    let routes = Router::new()
        .route(&root, draw(render::page))
        .route(&format!("{root}fleet"), draw(render::fleet))
        .route(&format!("{root}page.css"), file("text/css", include_str!("page.css")))
        .route(&format!("{root}page.js"), file("text/javascript", include_str!("page.js")))
        .layer(map_response(guard));
    let address = format!("http://{}{root}", listener.local_addr()?);
    Ok((address, axum::serve(listener, routes.with_state(latest)).into_future()))
}
