//! Evaluates a claim's CEL selectors on a device, as its ResourceSlice would show it.

use std::collections::HashMap;
use std::hash::BuildHasher;
use std::sync::{Arc, LazyLock, Mutex, PoisonError, Weak};

use aliquot_model::request::selection::{self, Trait};
use aliquot_model::{Device, DeviceId, Index, Mib, Minor, Quantity, Vendor};
use cel::common::ast::Expr;
use cel::extractors::This;
use cel::{Context, Env, ExecutionError, IdedExpr, Program, Value, extensions};
use k8s_openapi::api::resource::v1::DeviceAttribute;

use crate::object::thousandths;
use crate::slice::{DRIVER, describe};

/// It bounds the depth of an expression, and so the stack that it takes.
const MOST_BYTES: usize = 2000;

/// None of these loops or makes a longer value, so an expression costs no more than its length.
const FUNCTIONS: &str = "_==_ _!=_ _<_ _<=_ _>_ _>=_ _&&_ _||_ !_ -_ _-_ _*_ _/_ _%_ _?_:_ _[_] _[?_] _?._ @in \
    contains startsWith endsWith matches lowerAscii upperAscii size int string orValue hasValue \
    quantity isGreaterThan isLessThan compareTo asInteger";

static ENV: LazyLock<Arc<Env>> = LazyLock::new(|| {
    let mut env = Env::stdlib();
    // Without them, an expression that needs them fails its trial.
    _ = env.add_extension(extensions::strings);
    _ = env.add_extension(extensions::bindings);
    Arc::new(env)
});

/// The pods of a workload share one, and with it its verdicts.
static IN_USE: LazyLock<Mutex<HashMap<String, Weak<Selector>>>> = LazyLock::new(Mutex::default);

pub struct Selector {
    text: String,
    program: Program,
    reads: Trait,
    /// By a hash of all that it may read of a device.
    verdicts: Mutex<HashMap<u64, bool>>,
}

/// The error says what Aliquot cannot evaluate.
pub fn compile(text: &str) -> Result<Arc<Selector>, String> {
    let mut in_use = IN_USE.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(known) = in_use.get(text).and_then(Weak::upgrade) {
        return Ok(known);
    }
    let selector = Arc::new(Selector::new(text)?);
    in_use.retain(|_, it| it.strong_count() > 0);
    in_use.insert(text.to_owned(), Arc::downgrade(&selector));
    Ok(selector)
}

impl Selector {
    fn new(text: &str) -> Result<Self, String> {
        if text.len() > MOST_BYTES {
            return Err(format!("is longer than {MOST_BYTES} bytes"));
        }
        let program = ENV.compile(text).map_err(|_| "is not valid CEL")?;
        let is_known = |name: &&str| FUNCTIONS.split_whitespace().any(|it| it == *name);
        match program.references().functions().into_iter().filter(|it| !is_known(it)).min() {
            Some(name) if name.starts_with(char::is_alphabetic) => Err(format!("calls {name}"))?,
            Some(_) => Err("has a loop or a +")?,
            None => {}
        }
        let mentions = |words: &[&str]| words.iter().any(|it| text.to_lowercase().contains(it));
        let reads = match (mentions(&["uuid", "pci", "\\"]), mentions(&["index", "numa"])) {
            (true, _) => Trait::Id,
            (_, true) => Trait::Index,
            _ => Trait::Product,
        };
        if has_computed_collection(program.expression()) {
            return Err("has a map, or a list of anything but constants".to_owned());
        }
        // The pattern is compiled for each device that may differ.
        if mentions(&["matches"]) && (reads == Trait::Id || text.contains('{')) {
            return Err("calls matches beside an id, a backslash or a brace".to_owned());
        }
        let selector = Self { text: text.to_owned(), program, reads, verdicts: Mutex::default() };
        let plain = Device::new(
            DeviceId("-".into()),
            Vendor::Nvidia,
            Index(0),
            Minor(0),
            "-".into(),
            Mib(2),
        );
        let complete =
            Device { numa: Some(0), pci: Some("-".into()), pcie_root: Some("-".into()), ..plain };
        match selector.evaluate(&complete) {
            Ok(Value::Bool(_)) => Ok(selector),
            Ok(_) => Err("is neither true nor false".to_owned()),
            Err(error) => Err(format!("fails: {error}")),
        }
    }

    fn evaluate(&self, device: &Device) -> Result<Value, ExecutionError> {
        // A quantity is its thousandths. The API server has checked that none meets a plain number.
        let quantity = |text: Arc<String>| match text.parse::<Quantity>() {
            Ok(it) => Ok(i64::try_from(it.thousandths()).unwrap_or(i64::MAX)),
            Err(error) => Err(ExecutionError::function_error("quantity", error)),
        };
        let mut context = Context::with_env(ENV.clone());
        _ = context.add_function("quantity", quantity);
        _ = context.add_function("isGreaterThan", |This(it): This<i64>, other: i64| it > other);
        _ = context.add_function("isLessThan", |This(it): This<i64>, other: i64| it < other);
        _ = context
            .add_function("compareTo", |This(it): This<i64>, other: i64| it.cmp(&other) as i64);
        _ = context.add_function("asInteger", |This(it): This<i64>| it / 1000);
        context.add_variable_from_value("device", variable(device));
        self.program.execute(&context)
    }
}

impl selection::Selector for Selector {
    fn text(&self) -> &str {
        &self.text
    }

    fn reads(&self) -> Trait {
        self.reads
    }

    /// An attribute that the device lacks rules it out.
    fn selects(&self, it: &Device) -> bool {
        let mut verdicts = self.verdicts.lock().unwrap_or_else(PoisonError::into_inner);
        let kind = (
            it.vendor,
            &it.product,
            it.memory,
            it.profile(),
            it.is_instance(),
            it.most_holders(true),
        );
        let key = verdicts.hasher().hash_one((
            kind,
            it.index,
            it.numa,
            (self.reads == Trait::Id).then_some(&it.id),
        ));
        *verdicts.entry(key).or_insert_with(|| self.evaluate(it) == Ok(Value::Bool(true)))
    }
}

/// With `cel.bind`, each such could be many times the size of the one before.
fn has_computed_collection(IdedExpr { expr, .. }: &IdedExpr) -> bool {
    match expr {
        Expr::Call(it) => {
            it.target.as_deref().into_iter().chain(&it.args).any(has_computed_collection)
        }
        Expr::Comprehension(it) => {
            [&it.accu_init, &it.result].into_iter().any(has_computed_collection)
        }
        Expr::Select(it) => has_computed_collection(&it.operand),
        Expr::List(it) => it.elements.iter().any(|it| !matches!(it.expr, Expr::Literal(_))),
        Expr::Map(_) | Expr::Struct(_) => true,
        Expr::Unspecified | Expr::Ident(_) | Expr::Literal(_) => false,
    }
}

fn variable(device: &Device) -> Value {
    let shown = describe(device, device.memory);
    let plain = |DeviceAttribute { string, int, bool, .. }| {
        string.map(Value::from).or(int.map(Value::Int)).unwrap_or(Value::Bool(bool == Some(true)))
    };
    let attributes = shown.attributes.into_iter().flatten().map(|(name, it)| (name, plain(it)));
    let amount = |it| Value::Int(thousandths(&it).try_into().unwrap_or(i64::MAX));
    let capacity = shown.capacity.into_iter().flatten().map(|(name, it)| (name, amount(it.value)));
    Value::from(HashMap::from([
        ("driver", Value::from(DRIVER)),
        ("attributes", by_domain(attributes)),
        ("capacity", by_domain(capacity)),
        ("allowMultipleAllocations", Value::Bool(shown.allow_multiple_allocations.is_some())),
    ]))
}

fn by_domain(all: impl Iterator<Item = (String, Value)>) -> Value {
    let mut domains = HashMap::<String, HashMap<String, Value>>::new();
    for (name, value) in all {
        let (domain, name) = name.split_once('/').unwrap_or((DRIVER, &name));
        domains.entry(domain.to_owned()).or_default().insert(name.to_owned(), value);
    }
    domains.into()
}

#[cfg(test)]
mod tests {
    use aliquot_model::fixtures::cards;
    use aliquot_model::request::selection::Selector;

    use super::*;

    fn written(short: &str) -> String {
        short
            .replace("IT", "device.attributes['gpu.aliquot.dev']")
            .replace("HAS", "device.capacity['gpu.aliquot.dev']")
    }

    #[test]
    fn a_selector_reads_what_the_slice_shows() {
        let mut devices = cards(&[24000, 81920]).devices;
        (devices[1].product, devices[1].numa) = ("NVIDIA H100 80GB".into(), Some(1));
        devices[0].pci = Some("0000:1a:00.0".into());
        let cases = [
            ("IT.product.contains('H100')", [false, true]),
            ("IT.product.lowerAscii().matches('[ah]100 ')", [false, true]),
            ("HAS.memory.compareTo(quantity('80Gi')) >= 0", [false, true]),
            (
                "HAS.memory.isLessThan(quantity('24Gi')) && HAS.compute.asInteger() == 100",
                [true, false],
            ),
            ("HAS.memory == quantity('24000Mi')", [true, false]),
            ("IT.index in [0, 2] && !IT.mig && IT.profile == ''", [true, false]),
            ("IT.uuid != '0'", [false, true]),
            ("IT.numa == 1", [false, true]),
            ("!has(IT.numa)", [true, false]),
            ("IT.?numa.orValue(0) == 0", [true, false]),
            (
                "cel.bind(it, IT, it.vendor == 'nvidia' && device.driver == 'gpu.aliquot.dev')",
                [true; 2],
            ),
            (
                "device.attributes['resource.kubernetes.io'].pciBusID.startsWith('0000:1a')",
                [true, false],
            ),
        ];
        for (text, selected) in cases {
            let selector = compile(&written(text)).unwrap();
            assert_eq!([0, 1].map(|at| selector.selects(&devices[at])), selected, "{text}");
        }
    }

    #[test]
    fn cards_that_differ_only_in_their_ids_get_verdicts_of_their_own() {
        let one = cards(&[24000]).devices.remove(0);
        let other = Device { id: DeviceId("other".into()), ..one.clone() };
        for name in ["'uuid'", "'UUID'.lowerAscii()", "'\\x75uid'"] {
            let selector = compile(&written(&format!("IT[{name}] == 'other'"))).unwrap();
            assert_eq!([&one, &other].map(|it| selector.selects(it)), [false, true], "{name}");
        }
    }

    #[test]
    fn what_cannot_be_evaluated_is_named() {
        let deep = format!("{}true{}", "(".repeat(900), ")".repeat(900));
        let cases = [
            ("false && semver('1.0.0').major() > 0", "calls major"),
            ("['A', 'H'].exists(it, IT.product.contains(it))", "has a loop"),
            ("device.attributes['gpu.nvidia.com'].type == 'gpu'", "fails"),
            ("cel.bind(a, [1, 1], cel.bind(b, [a, a], size(b) > 0))", "anything but constants"),
            ("IT.product.matches('(a{999}){999}')", "calls matches"),
            ("IT.product", "neither true nor false"),
            ("IT.product ==", "not valid CEL"),
            (&deep, "not valid CEL"),
            (&"true || ".repeat(300), "longer than"),
        ];
        for (text, cause) in cases {
            let refusal = compile(&written(text)).err().unwrap();
            assert!(refusal.contains(cause), "{text}: {refusal}");
        }
    }
}
