//! Imports go down the table in `docs/architecture.md`, and never in a circle.
#![cfg(test)]

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use proc_macro2::{TokenStream, TokenTree};
use quote::ToTokens;
use syn::{Item, UseTree, Visibility};

type Name = Vec<String>;

/// One file, without its tests.
#[derive(Default)]
struct Module {
    children: BTreeSet<String>,
    imports: BTreeMap<String, Name>,
    /// All that its code names. A `pub use` only passes a name on.
    paths: BTreeSet<Name>,
}

type Crate = BTreeMap<Name, Module>;

fn leaves(tree: &UseTree, path: &[String]) -> Vec<(String, Name)> {
    let with = |last: &syn::Ident| [path, &[last.to_string()]].concat();
    match tree {
        UseTree::Path(it) => leaves(&it.tree, &with(&it.ident)),
        UseTree::Group(it) => it.items.iter().flat_map(|it| leaves(it, path)).collect(),
        UseTree::Name(it) if it.ident == "self" => {
            vec![(path.last().unwrap().clone(), path.to_vec())]
        }
        UseTree::Name(it) => vec![(it.ident.to_string(), with(&it.ident))],
        UseTree::Rename(it) => vec![(it.rename.to_string(), with(&it.ident))],
        UseTree::Glob(_) => vec![(path.join("::"), [path, &["*".into()]].concat())],
    }
}

/// By tokens, so that those in macros count too.
fn collect_paths(tokens: TokenStream, paths: &mut BTreeSet<Name>) {
    let (mut path, mut colons) = (Name::new(), 0);
    for token in tokens {
        match &token {
            TokenTree::Punct(it) if it.as_char() == ':' => colons += 1,
            _ => {
                if std::mem::take(&mut colons) != 2 || !matches!(token, TokenTree::Ident(_)) {
                    paths.extend(Some(std::mem::take(&mut path)).filter(|it| it.len() > 1));
                }
                match token {
                    TokenTree::Ident(it) => path.push(it.to_string()),
                    TokenTree::Group(it) => collect_paths(it.stream(), paths),
                    _ => {}
                }
            }
        }
    }
    paths.extend(Some(path).filter(|it| it.len() > 1));
}

fn read(source: &dyn Fn(&[String]) -> String, name: Name, all: &mut Crate) {
    let mut module = Module::default();
    for item in syn::parse_file(&source(&name)).unwrap().items {
        match item {
            Item::Mod(it)
                if it.ident == "tests"
                    || it
                        .attrs
                        .iter()
                        .any(|it| it.to_token_stream().to_string().contains("(test")) => {}
            Item::Mod(it) if it.content.is_none() => {
                module.children.insert(it.ident.to_string());
                read(source, [name.clone(), vec![it.ident.to_string()]].concat(), all);
            }
            Item::Use(it) => {
                let found = leaves(&it.tree, &[]);
                let is_private = matches!(it.vis, Visibility::Inherited);
                module.paths.extend(found.iter().filter(|_| is_private).map(|it| it.1.clone()));
                module.imports.extend(found);
            }
            other => collect_paths(other.to_token_stream(), &mut module.paths),
        }
    }
    all.insert(name, module);
}

/// The module that `path` leads to, and whether it names an item there. `None` outside the crate.
fn resolve(all: &Crate, from: &[String], path: &[String]) -> Option<(Name, bool)> {
    let mut at = from.to_vec();
    for (step, segment) in path.iter().enumerate() {
        let module = &all[&at];
        match segment.as_str() {
            "crate" => at.clear(),
            "self" => {}
            "super" => _ = at.pop(),
            _ if module.children.contains(segment) => at.push(segment.clone()),
            _ => match module.imports.get(segment).filter(|it| it[0] != *segment) {
                Some(imported) => match resolve(all, &at, imported)? {
                    (inner, false) => at = inner,
                    item => return Some(item),
                },
                None => return (step > 0).then_some((at, true)),
            },
        }
    }
    Some((at, false))
}

/// The imports that lie on a circle.
fn circles(source: &dyn Fn(&[String]) -> String) -> Vec<String> {
    let mut all = Crate::new();
    read(source, Name::new(), &mut all);
    let mut edges = BTreeSet::new();
    for (name, module) in &all {
        let items = module
            .paths
            .iter()
            .filter_map(|path| resolve(&all, name, path))
            .filter(|it| it.1 && it.0 != *name);
        edges.extend(items.map(|(target, _)| (name.join("::"), target.join("::"))));
    }
    let reaches = |from: &String, goal: &String| {
        let (mut seen, mut pending) = (BTreeSet::new(), vec![from]);
        while let Some(at) = pending.pop() {
            pending.extend(
                edges.iter().filter(|it| it.0 == *at && seen.insert(&it.1)).map(|it| &it.1),
            );
        }
        seen.contains(goal)
    };
    edges
        .iter()
        .filter(|(from, to)| reaches(to, from))
        .map(|(from, to)| format!("{from} > {to}"))
        .collect()
}

fn crates() -> BTreeSet<String> {
    let folders = fs::read_dir(xtask::project().join("crates")).unwrap();
    folders.map(|it| it.unwrap().file_name().into_string().unwrap()).collect()
}

#[test]
fn no_files_of_a_crate_import_each_other_in_a_circle() {
    let of_crate = |name: String| {
        let root = xtask::project().join("crates").join(&name).join("src");
        let source = |module: &[String]| {
            let stem = root.join(module.join("/"));
            let places = [
                stem.with_extension("rs"),
                stem.join("mod.rs"),
                stem.join("lib.rs"),
                stem.join("main.rs"),
            ];
            places.iter().find_map(|it| fs::read_to_string(it).ok()).unwrap()
        };
        Some(circles(&source))
            .filter(|it| !it.is_empty())
            .map(|it| format!("{name}: {}\n", it.join(", ")))
    };
    let found: String = crates().into_iter().filter_map(of_crate).collect();
    assert!(found.is_empty(), "move what both need into a file of its own:\n{found}");
}

#[test]
fn a_circle_is_seen_through_a_re_export_and_inside_a_macro() {
    let with_two = |two: &'static str| {
        circles(&|module| {
            match module.concat().as_str() {
                "" => "mod one; mod two; pub use one::One;",
                "one" => "use crate::two; pub struct One; fn it() { select!(two::run()) }",
                _ => two,
            }
            .to_owned()
        })
    };
    assert_eq!(with_two("use crate::One; pub fn run() {}"), ["one > two", "two > one"]);
    assert_eq!(with_two("pub fn run() {} #[cfg(test)] mod tests { use crate::One; }"), [""; 0]);
}

#[test]
fn each_crate_depends_only_on_those_below_it_in_the_architectures_table() {
    let read = |path: &Path| fs::read_to_string(xtask::project().join(path)).unwrap();
    let page = read(Path::new("docs/architecture.md"));
    let order: Vec<_> = page
        .lines()
        .filter_map(|line| line.strip_prefix("| `crates/")?.split('`').next())
        .collect();
    assert_eq!(order.iter().map(ToString::to_string).collect::<BTreeSet<_>>(), crates());
    for (at, name) in order.iter().enumerate() {
        let manifest = read(&Path::new("crates").join(name).join("Cargo.toml"));
        for line in manifest.lines().filter_map(|line| line.strip_prefix("aliquot-")) {
            let other = line.split(['.', ' ', '-']).next().unwrap();
            assert!(
                order[at + 1..].contains(&other),
                "{name} depends on {other}, which is not below it"
            );
        }
    }
}
