//! What a release stored must open whole in every later one. Never edit a sample: add one.

use aliquot_model::hardware::cuts::Cuts;
use aliquot_model::hardware::faults::FaultLog;
use aliquot_model::{
    Assignment, Claim, Config, Inventory, LiveUsage, Mode, NodeReport, Record, RecordError,
};

const INVENTORY_V1: &str = include_str!("samples/inventory-v1.json");
const REPORT_V1: &str = include_str!("samples/report-v1.json");
const STATUS_V1: &str = include_str!("samples/status-v1.json");
const FAULTS_V1: &str = include_str!("samples/faults-v1.json");
const CLAIM_V1: &str = include_str!("samples/claim-v1.json");
const ASSIGNMENT_V1: &str = include_str!("samples/assignment-v1.json");

#[test]
fn version_1_records_open_whole() {
    assert_eq!(Inventory::decode(INVENTORY_V1).unwrap().encode(), INVENTORY_V1.trim());
    // That remark is no longer true of any share.
    let assignment = ASSIGNMENT_V1.trim().replace(r#","memoryUncapped":true"#, "");
    assert_eq!(Assignment::decode(ASSIGNMENT_V1).unwrap().encode(), assignment);
    assert_eq!(Claim::decode(CLAIM_V1).unwrap().encode(), CLAIM_V1.trim());
    assert_eq!(NodeReport::decode(REPORT_V1).unwrap().encode(), REPORT_V1.trim());
    assert_eq!(FaultLog::decode(FAULTS_V1).unwrap().encode(), FAULTS_V1.trim());
    assert_eq!(LiveUsage::decode(STATUS_V1).unwrap().encode(), STATUS_V1.trim());
}

#[test]
fn the_records_of_instances_that_are_cut_on_demand_open_whole() {
    fn check<R: Record>(text: &str) {
        assert_eq!(R::decode(text).unwrap().encode(), text.trim());
    }
    let assignment = include_str!("samples/assignment-mig-v1.json");
    check::<Cuts>(include_str!("samples/mig-v1.json"));
    check::<Inventory>(include_str!("samples/inventory-mig-v1.json"));
    check::<Assignment>(assignment);
    assert!(Assignment::decode(&assignment.replace(r#","slices":4"#, "")).is_err());
}

#[test]
fn the_first_configuration_opens_whole_and_a_later_key_is_passed_over() {
    let text = include_str!("samples/config-v1.json");
    assert_eq!(Config::decode(text).unwrap().encode(), text.trim());
    assert_eq!(Config::decode(r#"{"version":1,"later":true}"#), Ok(Config::default()));
}

#[test]
fn fields_and_modes_of_a_later_release_do_not_hide_the_node() {
    let later = INVENTORY_V1.replace(r#""mode":"whole""#, r#""mode":"later","more":[1]"#);
    let modes: Vec<_> =
        Inventory::decode(&later).unwrap().devices.iter().map(|it| it.mode).collect();
    assert_eq!(modes[..3], [Mode::Shared, Mode::Unknown, Mode::Host]);
}

#[test]
fn a_later_version_is_refused_by_its_number() {
    let error = Assignment::decode(r#"{"version":2,"other":true}"#).unwrap_err();
    assert!(matches!(error, RecordError::Version { found: 2, .. }), "{error}");
}

#[test]
fn a_garbled_record_is_never_read_as_empty() {
    let no_memory = ASSIGNMENT_V1.replace("8000", "0");
    for text in ["", "{}", r#"{"version":1}"#, &ASSIGNMENT_V1[..60], &no_memory] {
        assert!(matches!(Assignment::decode(text), Err(RecordError::Malformed { .. })), "{text}");
    }
    let twins =
        INVENTORY_V1.replace("9f2c41d07be3a516-1", "GPU-5d1c0b3e-6a52-4c0e-9f43-0d6f1f6f2a10");
    assert!(Inventory::decode(&twins).unwrap_err().to_string().contains("two devices"));
}
