//! OpenNebula's VM context and a typed OneGate client.
