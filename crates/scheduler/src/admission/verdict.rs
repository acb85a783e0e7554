//! What a webhook answers: the edits to an object, and the warnings for its author.

use json_patch::jsonptr::PointerBuf;
use json_patch::{AddOperation, PatchOperation, RemoveOperation};
use k8s_openapi::api::core::v1::EnvVar;
use serde_json::{Value, json};

#[derive(Debug, Default)]
pub struct Verdict {
    pub patch: Vec<PatchOperation>,
    pub warnings: Vec<String>,
}

impl Verdict {
    pub fn set(&mut self, parent: &str, key: &str, value: impl Into<Value>) {
        let (path, value) = (pointer(parent, key), value.into());
        self.patch.push(PatchOperation::Add(AddOperation { path, value }));
    }

    pub fn remove(&mut self, parent: &str, key: &str) {
        self.patch.push(PatchOperation::Remove(RemoveOperation { path: pointer(parent, key) }));
    }

    /// `container` is a JSON pointer, and `env` what it had before any edit.
    pub fn add_variables(
        &mut self,
        container: &str,
        env: Option<&[EnvVar]>,
        added: impl IntoIterator<Item = (&'static str, String)>,
    ) {
        for (count, (name, value)) in added.into_iter().enumerate() {
            let variable = json!({"name": name, "value": value});
            if env.is_none() && count == 0 {
                self.set(container, "env", [variable]);
            } else {
                self.set(&format!("{container}/env"), "-", variable);
            }
        }
    }
}

fn pointer(parent: &str, key: &str) -> PointerBuf {
    PointerBuf::from_tokens(parent.split('/').skip(1).chain([key]))
}
