//! A device plugin that came before Aliquot. It has that one's resources and ids, and gives every
//! container the same answer.
//!
//! Its arguments are `NVIDIA_VISIBLE_DEVICES`, and then `RESOURCE=ID` or `RESOURCE=PREFIX*COUNT`
//! for each resource.

use std::path::Path;

use anyhow::Context;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, future};
use proto::device_plugin_server::{DevicePlugin, DevicePluginServer};
use proto::registration_client::RegistrationClient;
use tokio::net::UnixListener;
use tokio_stream::wrappers::UnixListenerStream;
use tonic::{Request, Response, Status};

#[allow(clippy::all, dead_code)]
mod proto {
    tonic::include_proto!("v1beta1");
}

const DIRECTORY: &str = "/var/lib/kubelet/device-plugins";

struct Plugin {
    visible: String,
    ids: Vec<String>,
}

type Reply<T> = Result<Response<T>, Status>;

#[tonic::async_trait]
impl DevicePlugin for Plugin {
    type ListAndWatchStream = BoxStream<'static, Result<proto::SlotList, Status>>;

    async fn get_device_plugin_options(&self, _: Request<proto::Empty>) -> Reply<proto::Options> {
        Ok(Response::new(Default::default()))
    }

    async fn list_and_watch(&self, _: Request<proto::Empty>) -> Reply<Self::ListAndWatchStream> {
        let slot = |id: &String| proto::Slot { id: id.clone(), health: "Healthy".into() };
        let list = proto::SlotList { slots: self.ids.iter().map(slot).collect() };
        Ok(Response::new(stream::iter([Ok(list)]).chain(stream::pending()).boxed()))
    }

    async fn allocate(&self, _: Request<proto::AllocateRequest>) -> Reply<proto::AllocateReply> {
        let envs = [("NVIDIA_VISIBLE_DEVICES".to_owned(), self.visible.clone())].into();
        let containers = vec![proto::Allocation { envs, ..Default::default() }];
        Ok(Response::new(proto::AllocateReply { containers }))
    }

    async fn pre_start_container(&self, _: Request<proto::SlotIds>) -> Reply<proto::Empty> {
        Ok(Response::new(Default::default()))
    }
}

async fn serve(visible: String, argument: String) -> anyhow::Result<()> {
    let (resource, ids) = argument.split_once('=').context("write RESOURCE=ID")?;
    let ids = match ids.split_once('*') {
        Some((prefix, count)) => {
            (0..count.parse()?).map(|it: u32| format!("{prefix}{it}")).collect()
        }
        None => vec![ids.to_owned()],
    };
    let endpoint = format!("{}-{}.sock", std::process::id(), resource.replace('/', "-"));
    let listener = UnixListener::bind(Path::new(DIRECTORY).join(&endpoint))?;
    let service = DevicePluginServer::new(Plugin { visible, ids });
    let server = tonic::transport::Server::builder();
    let server =
        tokio::spawn(server.serve_with_incoming(service, UnixListenerStream::new(listener)));
    let (version, resource_name) = ("v1beta1".into(), resource.into());
    let mut kubelet =
        RegistrationClient::connect(format!("unix://{DIRECTORY}/kubelet.sock")).await?;
    kubelet
        .register(proto::RegisterRequest { version, endpoint, resource_name, options: None })
        .await?;
    Ok(server.await??)
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let mut arguments = std::env::args().skip(1);
    let visible = arguments.next().context("name the visible devices")?;
    future::try_join_all(arguments.map(|it| serve(visible.clone(), it))).await.map(drop)
}
