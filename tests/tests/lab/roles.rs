//! Which VMs are oneburst's to end.

use oneburst_tests::{Lab, Workstation, wait_for, wait_for_words, wait_until};
use serde_json::{Value, json};

use crate::fixed;

#[test]
fn a_sites_own_role_is_no_pool_is_never_touched_and_is_named_while_it_holds_up_scaling() {
    let here = Workstation::new(&[]);
    here.instantiate_edited_elastic("templates", |service| {
        let mut login = service["roles"][1].clone();
        login["name"] = json!("login");
        login["cardinality"] = json!(1);
        login["template_contents"]["CONTEXT"]["ONEBURST_ROLE"] = json!("none");
        service["roles"].as_array_mut().unwrap().push(login);
    });
    let lab = &here.lab;

    let login = wait_for("the login VM", || lab.workers().pop().filter(|vm| vm.state == "RUNNING")).id;
    wait_for_words(&format!("VM {login} has not reported READY, which holds up all scaling"), || {
        lab.user("oneburst status --json 2>&1 || true")
    });
    assert_eq!(lab.on(login, "oneburst-worker role"), "none");
    assert_eq!(lab.root("sinfo -h -o %R | sort -u | xargs"), "all worker");

    lab.run(&["attribute", &login.to_string(), "READY", "YES"]);
    here.wait_for_shapes();
    lab.user("srun true");
    let touches_it =
        |request: &Value| request["method"] != "GET" && request["path"].to_string().contains(&format!("/vms/{login}"));
    assert!(!lab.requests().iter().any(touches_it));
    assert!(!lab.root("oneburst doctor || true").contains(&format!("VM {login} ")));
}

#[test]
fn a_pool_that_is_scaled_by_hand_keeps_a_vm_that_cannot_join_and_lets_the_service_go_on() {
    let lab = Lab::on_oneflow(&(fixed(0) + "boot_timeout = \"8s\"\n"), &[]);
    lab.fault("boot-hang on");
    lab.run(&["scale", "worker", "1"]);
    wait_for_words("is kept since pool worker is scaled by hand", || lab.status()["problems"].to_string());
    wait_until("the scale to end", || lab.service_state() == "RUNNING");
    lab.let_the_controller_look(3);
    let vm = lab.workers().remove(0);
    assert_eq!((vm.state.as_str(), &lab.status()["pools"][0]["unavailable"]), ("RUNNING", &json!(1)));

    lab.fault("boot-hang off");
    lab.act("reboot --hard", vm.id);
    lab.wait_for_idle(1);
}
