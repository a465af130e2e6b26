# Plans for each host on that host, and applies the plan. shortwire must be installed there.
#   ansible-playbook -i inventory ansible/tune.yml -e shortwire_interface=eth0 -e shortwire_goal=latency
- name: Tune hosts with shortwire
  hosts: all
  become: true
  gather_facts: false
  vars:
    program: "{{ shortwire_program | default('shortwire') }}"
    state_dir: "{{ shortwire_state_dir | default('/var/lib/shortwire') }}"
    # Further flags of `tune plan`, such as ['--host-wide', '--port', '53'].
    flags: "{{ shortwire_flags | default([]) }}"
  tasks:
    - name: Plan
      ansible.builtin.command:
        argv: "{{ [program, 'tune', 'plan', '--json', '--interface', shortwire_interface, '--goal', shortwire_goal] + flags }}"
      register: plan
      check_mode: false
      changed_when: ansible_check_mode and (plan.stdout | from_json).changes | length > 0

    - name: Apply
      ansible.builtin.command:
        argv: ["{{ program }}", tune, apply, /dev/stdin, --yes, --json, --state-dir, "{{ state_dir }}"]
        stdin: "{{ plan.stdout | from_json | to_json }}"
      register: applied
      when: not ansible_check_mode
      changed_when: applied.rc == 0 and (applied.stdout | from_json).changed
