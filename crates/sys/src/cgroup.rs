//! Which cgroup a task's CPU time is charged to.

/// From the text of `/proc/PID/cgroup`: the folder of the hierarchy under the cgroup mount, and the
/// path there.
pub fn of_cpu(text: &str) -> Option<(&'static str, &str)> {
    if let Some(path) = path_of(text, "cpu") {
        return Some(("/cpu", path));
    }
    // The unified hierarchy lists no controllers.
    Some(("", path_of(text, "")?))
}

fn path_of<'a>(text: &'a str, controller: &str) -> Option<&'a str> {
    text.lines().find_map(|line| {
        let (_id, rest) = line.split_once(':')?;
        let (controllers, path) = rest.split_once(':')?;
        let has_it = controllers.split(',').any(|name| name == controller);
        has_it.then_some(path)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_old_cpu_hierarchy_wins_over_the_unified_one() {
        assert_eq!(
            of_cpu("0::/a\n3:cpuset:/b\n2:cpu,cpuacct:/c:d\n"),
            Some(("/cpu", "/c:d"))
        );
        assert_eq!(of_cpu("3:cpuset:/b\n0::/a\n"), Some(("", "/a")));
        assert_eq!(of_cpu("3:cpuset:/b\n"), None);
    }
}
